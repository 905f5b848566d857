"""Random layers and inputs, and the two ways to differentiate them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn
from jaxnet.layers.recurrent import GruCell


def pair(rng, low, high):
    return tuple(int(n) for n in rng.integers(low, high + 1, 2))


def image_shape(rng, span=(1, 1)):
    height, width = np.add(span, pair(rng, 0, 5)).tolist()
    return int(rng.integers(1, 4)), height, width, int(rng.integers(1, 4))


def padding(rng, below):
    sides = tuple(pair(rng, 0, most - 1) for most in below)
    return ["SAME", "VALID", sides, sides][rng.integers(4)]


def conv(rng):
    kernel, dilation = pair(rng, 1, 4), pair(rng, 1, 2)
    layer = jn.Conv(
        int(rng.integers(1, 5)),
        kernel,
        stride=pair(rng, 1, 3),
        padding=padding(rng, (5, 5)),
        dilation=dilation,
        bias=bool(rng.integers(2)),
    )
    return layer, image_shape(rng, (np.array(kernel) - 1) * dilation + 1)


def pool(kind, rng, **settings):
    window = pair(rng, 1, 4)
    layer = kind(window, stride=pair(rng, 1, 4), padding=padding(rng, window), **settings)
    return layer, image_shape(rng, window)


def any_shape(rng):
    return tuple(int(n) for n in rng.integers(3, 6, rng.integers(2, 5)))


def residual(rng):
    shape = any_shape(rng)
    return jn.Residual(jn.chain(jn.Dense(3), jn.Tanh(), jn.Dense(shape[-1]))), shape


def tied(rng):
    shape = any_shape(rng)
    net = jn.chain(jn.Dense(2), jn.Tanh(), jn.Dense(shape[-1]))
    return jn.tie(net, "dense_1/w", to="dense_0/w", transpose=True), shape


def sequence_shape(rng, features=None):
    return int(rng.integers(2, 4)), int(rng.integers(3, 6)), features or int(rng.integers(2, 5))


def attention(rng, **settings):
    layer = jn.Attention(4, causal=bool(rng.integers(2)), bias=bool(rng.integers(2)), **settings)
    return layer, sequence_shape(rng, 8)


DRAW = {
    "conv": conv,
    "max_pool": partial(pool, jn.MaxPool),
    "mean_pool": lambda rng: pool(jn.MeanPool, rng, count_padding=bool(rng.integers(2))),
    "pyramid_max": lambda rng: (jn.PyramidPool(pair(rng, 1, 4)), image_shape(rng)),
    "pyramid_mean": lambda rng: (jn.PyramidPool(pair(rng, 1, 4), "mean"), image_shape(rng)),
    "dense": lambda rng: (jn.Dense(3, bias=bool(rng.integers(2))), any_shape(rng)),
    "leaky_relu": lambda rng: (jn.LeakyRelu(rng.uniform(-1, 2)), any_shape(rng)),
    "dropout": lambda rng: (jn.Dropout(rng.uniform(0.1, 0.9)), any_shape(rng)),
    "residual": residual,
    "tied": tied,
    "attention": attention,
    "attention_options": partial(attention, kv_heads=2, rotary=True, dropout=0.3),
    "positions": lambda rng: (jn.Positions(7), sequence_shape(rng)),
    "last_position": lambda rng: (jn.LastPosition(), sequence_shape(rng)),
    "lstm": lambda rng: (jn.Lstm(3, reverse=bool(rng.integers(2))), sequence_shape(rng)),
    "gru": lambda rng: (jn.Gru(3, reverse=bool(rng.integers(2))), sequence_shape(rng)),
    "recurrent": lambda rng: (jn.Recurrent(GruCell(2)), sequence_shape(rng)),
} | {
    name: lambda rng, layer=layer: (layer, any_shape(rng))
    for name, layer in {
        "flatten": jn.Flatten(),
        "relu": jn.Relu(),
        "gelu": jn.Gelu(),
        "gelu_approximate": jn.Gelu(approximate=True),
        "rms_norm": jn.RmsNorm(),
        "silu": jn.Silu(),
        "product": jn.Product(jn.Dense(2), jn.chain(jn.Dense(2), jn.Silu()), jn.Dense(2)),
        "sigmoid": jn.Sigmoid(),
        "tanh": jn.Tanh(),
        "softmax": jn.Softmax(),
        "layer_norm": jn.LayerNorm(),
        "batch_norm": jn.BatchNorm(),
        "sum": jn.Sum(jn.Dense(2), jn.chain(jn.Tanh(), jn.Dense(2))),
        "concatenate": jn.Concatenate(jn.Dense(2), jn.chain(), jn.Tanh()),
    }.items()
}
"""For each kind of layer, `rng -> (layer, shape of an input)`."""


def random_like(rng, tree, dtype=None):
    return jax.tree.map(lambda a: rng.standard_normal(a.shape).astype(dtype or a.dtype), tree)


def random_params(rng, layer, x):
    """Nothing starts at 0 or 1, where a missing term could hide."""
    shapes = jax.eval_shape(lambda x: layer.init(jax.random.key(0), x), x)
    dtype = jax.tree.leaves(x)[0].dtype
    return random_like(rng, shapes, dtype if jnp.issubdtype(dtype, jnp.floating) else None)


def random_case(kind, seed, dtype="float64"):
    """`(layer, params, x)`."""
    rng = np.random.default_rng(seed)
    layer, shape = DRAW[kind](rng)
    x = rng.standard_normal(shape).astype(dtype)
    return layer, random_params(rng, layer, x), x


def training(layer, params):
    return jn.Mode(jax.random.key(1), layer.init_state(params), train=True)


def by_hand(layer, params, x, dy, mode=None):
    """`(y, (dparams, dx))`."""
    y, saved = layer.forward(params, x, mode or training(layer, params))
    return y, layer.backward(params, saved, dy)


def by_autodiff(layer, params, x, dy, mode=None):
    """`(y, (dparams, dx))`."""
    y, pull = jax.vjp(partial(layer, mode=mode or training(layer, params)), params, x)
    return y, pull(dy)


def random_dy(layer, params, x):
    y = jax.eval_shape(lambda params, x: layer(params, x, training(layer, params)), params, x)
    return random_like(np.random.default_rng(0), y)


@partial(jax.jit, static_argnums=0)
def both_ways(layer, params, x, dy, mode=None):
    return by_hand(layer, params, x, dy, mode), by_autodiff(layer, params, x, dy, mode)


compiled_by_hand = jax.jit(by_hand, static_argnums=0)
