"""Search our layers and losses, and the rules of JAX and optax, for wrong gradients."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy import special

import jaxnet as jn
from experiments.checkers.programs import normal
from jaxnet.layers.recurrent import LstmCell


class Target(NamedTuple):
    """A call of `search` on code that is believed to be right."""

    name: str
    f: Any
    args: tuple[Any, ...]
    where: Callable[..., Any] | None = None


def _ours() -> Iterator[Target]:
    rows, images, sequences = normal(0, 4, 3), normal(1, 2, 5, 4, 2), normal(2, 2, 3, 4)
    branch = jn.chain(jn.Dense(3), jn.Tanh())
    padded = jn.Padded(jn.chain(jn.Positions(5), jn.Attention(2), jn.Lstm(2), jn.LastPosition()))
    for x, layers in (
        (rows, [jn.Dense(2), jn.Relu(), jn.LeakyRelu(0.1), jn.Gelu(), jn.Sigmoid(), jn.Tanh()]),
        (rows, [jn.Softmax(), jn.LayerNorm(), jn.RmsNorm(), jn.BatchNorm(), jn.Dropout(0.4)]),
        (
            rows,
            [jn.Residual(branch), jn.Sum(branch, jn.Dense(3)), jn.Concatenate(branch, jn.Tanh())],
        ),
        (
            rows,
            [
                jn.tie(
                    jn.chain(jn.Dense(2), jn.Dense(3)), "dense_1/w", to="dense_0/w", transpose=True
                )
            ],
        ),
        (
            images,
            [jn.Conv(2, 3), jn.MaxPool(2), jn.MeanPool(2), jn.PyramidPool((1, 2)), jn.Flatten()],
        ),
        (sequences, [jn.Attention(2, causal=True), jn.Positions(5), jn.LastPosition()]),
        (
            sequences,
            [jn.Lstm(2), jn.Gru(2), jn.Recurrent(LstmCell(2), hidden=(2, 2), reverse=True)],
        ),
        (sequences, [jn.Attention(2, kv_heads=1, rotary=True, dropout=0.3)]),
        ((sequences, jnp.array([[True, True, False], [True, True, True]])), [padded]),
        (jnp.array([[0, 3, 1], [4, 2, 5]]), [jn.Embedding(6, 2)]),
    ):
        for layer in layers:
            yield Target(
                f"jaxnet.{type(layer).__name__}", layer, (layer.init(jax.random.key(0), x), x)
            )
    labels, bits = jnp.array([0, 2, 1, 2]), jnp.float32(normal(3, 4, 3) > 0)
    for loss, last, target in (
        (jn.MeanSquaredError(), [], normal(4, 4, 3)),
        (jn.SoftmaxCrossEntropy(), [], labels),
        (jn.SigmoidCrossEntropy(), [], bits),
        (jn.CrossEntropy(), [jn.Softmax()], labels),
        (jn.BinaryCrossEntropy(), [jn.Sigmoid()], bits),
    ):
        net = jn.chain(jn.Dense(3), *last)
        args = net.init(jax.random.key(0), rows), (rows, target)
        yield Target(f"jaxnet.{type(loss).__name__}", jn.Objective(net, loss), args)


def _published() -> Iterator[Target]:
    """The functions of jax.nn, jax.scipy.special and optax that have, or call, a custom rule."""
    x, y, share = normal(0, 5), normal(1, 5), jax.nn.sigmoid(normal(2, 5))
    for name in ("relu", "relu6", "softplus", "log_sigmoid", "mish", "softmax", "soft_sign"):
        yield Target(f"jax.nn.{name}", getattr(jax.nn, name), (x,))
    yield Target("jax.nn.log1mexp", jax.nn.log1mexp, (share,))

    def moderate(*args: Array) -> bool:  # Their series take very long far from 1.
        return all(((a > 1e-3) & (a < 50)).all() for a in args)

    for name, args, where in (
        ("log_ndtr", (x,), None),
        ("logit", (share,), None),
        ("entr", (share,), None),
        ("xlogy", (x, share), None),
        ("xlog1py", (x, share), None),
        ("poch", (1 + share, share), moderate),
        ("zeta", (2 + share, 1 + share), moderate),
        ("sici", (x,), None),
        ("exp1", (1 + share,), moderate),
        ("expi", (share,), moderate),
        ("expn", (2, 1 + share), lambda n, x: moderate(x)),
        ("hyp1f1", (share, 1 + share, abs(x)), moderate),
        ("hyp2f1", (share, 1 + share, 3 + share, share), moderate),
        ("erfcx", (x,), None),
        ("dawsn", (x,), None),
        ("wofz", (x + 1j * share,), None),
        ("fresnel", (x,), None),
        ("owens_t", (x, y), None),
        ("rel_entr", (share, 1 - share), None),
        ("ndtri", (share,), None),
        ("ndtri_exp", (-share,), None),
        ("erfcinv", (share,), None),
    ):
        if hasattr(special, name):  # the last two came after jax 0.10
            yield Target(f"jax.scipy.special.{name}", getattr(special, name), args, where)
    for name, inverse in (("betaincinv", (2.0, 3.0)), ("gammaincinv", (2.0,))):
        if hasattr(special, name):
            f = partial(getattr(special, name), *inverse)  # they have no rule for these
            yield Target(f"jax.scipy.special.{name}", f, (share,), moderate)
    scores, labels = normal(3, 4, 3), jnp.array([0, 2, 1, 2])
    for name, f, args in (
        ("sigmoid_binary_cross_entropy", optax.sigmoid_binary_cross_entropy, (x, share)),
        ("sigmoid_focal_loss", optax.sigmoid_focal_loss, (x, share)),
        ("safe_softmax_cross_entropy", optax.safe_softmax_cross_entropy, (y, share / share.sum())),
        ("log_cosh", optax.log_cosh, (x, y)),
        ("projection_simplex", optax.projections.projection_simplex, (x,)),
        ("multiclass_sparsemax_loss", optax.losses.multiclass_sparsemax_loss, (scores, labels)),
    ):
        yield Target(f"optax.{name}", f, args)


def _gpu_kernels() -> Iterator[Target]:
    try:
        from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm
    except ImportError:
        print("This JAX no longer ships the Pallas kernels for GPUs.")
        return
    args = normal(0, 1, 2, 16), normal(1, 16), normal(2, 16)

    # The kernels check no shapes, and read past the end of an argument that is too short.
    def one_width(x: Array, weight: Array, bias: Array) -> bool:
        return x.ndim == 3 and weight.shape == bias.shape == x.shape[-1:]

    def one_shape(q: Array, k: Array, v: Array) -> bool:
        return q.shape == k.shape == v.shape

    for name, norm in (("layer_norm", layer_norm.layer_norm), ("rms_norm", rms_norm.rms_norm)):
        yield Target(f"pallas.{name}", partial(norm, interpret=True), args, one_width)
    blocks = attention.BlockSizes(16, 16, 16, 16, 16, 16)
    mha = partial(attention.mha, segment_ids=None, causal=True, block_sizes=blocks, interpret=True)
    yield Target(
        "pallas.mha", mha, tuple(normal(seed, 1, 16, 1, 16) for seed in range(3)), one_shape
    )


def _tpu_kernels() -> Iterator[Target]:
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu import flash_attention, megablox, splash_attention

    def flash(q: Array, k: Array, v: Array) -> Any:
        return flash_attention.flash_attention(q, k, v, causal=True, sm_scale=0.25)

    def grouped(lhs: Array, rhs: Array) -> Any:
        return megablox.gmm(lhs, rhs, jnp.array([40, 88]), interpret=True)

    def like(example: tuple[Array, ...]) -> Callable[..., bool]:  # Their blocks fix the shapes.
        return lambda *args: all(a.shape == b.shape for a, b in zip(args, example, strict=True))

    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((128, 128))])
    splash = splash_attention.make_splash_mha_single_device(mask, interpret=True)
    heads = tuple(normal(seed, 1, 128, 128) / 4 for seed in range(3))
    matrices = normal(0, 128, 128), normal(1, 2, 128, 128)
    yield Target("pallas.splash_attention", splash, heads, like(heads))
    yield Target("pallas.gmm", grouped, matrices, like(matrices))
    batch = tuple(a[None] for a in heads)
    plainly: Any = True  # The TPU's own interpreter runs in callbacks, and is far slower.
    with tpu.force_tpu_interpret_mode(plainly):
        yield Target("pallas.flash_attention", flash, batch, like(batch))


def search_libraries(prefixes: list[str], budget: int) -> None:
    """Print what `search` says of each of our layers and losses, and of each published rule."""
    for name, f, args, where in chain(_ours(), _published(), _gpu_kernels(), _tpu_kernels()):
        if name.startswith(tuple(prefixes or [""])):
            began = time.perf_counter()
            report = jn.search(f, *args, where=where, budget=budget, raises=False)
            print(f"{name}: {report.verdict} ({time.perf_counter() - began:.0f} s)", flush=True)
            if not report:
                print(report, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="such as jaxnet or optax; default: all")
    parser.add_argument("--budget", type=int, default=320, help="default: %(default)s points")
    options = parser.parse_args()
    search_libraries(options.prefixes, options.budget)
