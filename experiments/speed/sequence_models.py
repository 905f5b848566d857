"""Language models for the race, in jaxnet and in plain JAX. All start from the same weights.

Every contender takes AdamW steps on the mean loss for each token, and returns its embedding, by
which a test sees that all do the same work.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxnet as jn
from experiments.gpt import gpt
from experiments.speed.race import Contender

RATE, DECAY = 1e-3, 0.01


@dataclass(frozen=True)
class Model:
    """A GPT of `layers` blocks or, with none, one LSTM between an embedding and a dense head.

    If it is `mixed`, its products are in bfloat16.
    """

    vocabulary: int
    length: int
    batch: int
    width: int
    layers: int
    steps: int
    heads: int = 4
    mixed: bool = False

    @property
    def tokens(self) -> int:
        """How many a contender trains on in one turn."""
        return self.steps * self.batch * self.length

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Random tokens, and the ones after them."""
        shape = self.steps * self.batch, self.length + 1
        text = np.random.default_rng(0).integers(self.vocabulary, size=shape, dtype=np.int32)
        return text[:, :-1].copy(), text[:, 1:].copy()

    def objective(self) -> jn.Objective:
        """The model in jaxnet's terms."""
        net: jn.Layer = jn.chain(
            ("tokens", jn.Embedding(self.vocabulary, self.width)),
            ("lstm", jn.Lstm(self.width)),
            ("head", jn.Dense(self.vocabulary, bias=False)),
        )
        if self.layers:
            net = gpt(self.vocabulary, self.length, self.width, self.layers, self.heads)
        return jn.Objective(jn.mixed(net) if self.mixed else net, jn.SoftmaxCrossEntropy())

    def weights(self) -> Any:
        """Small random parameters, laid out as jaxnet's, with the norms' scales near 1."""
        rng = np.random.default_rng(1)
        shapes = jax.eval_shape(self.objective().net.init, jax.random.key(0), self.data()[0])

        def draw(path: Any, leaf: Any) -> Any:
            return 0.02 * rng.standard_normal(leaf.shape, np.float32) + (path[-1].key == "scale")

        return jax.tree.map_with_path(draw, shapes)


def jaxnet(model: Model) -> Contender:
    """`fit` with its default settings, but for the progress bar."""
    descent = jn.Descent(model.objective(), _optimizer(), batch_size=model.batch)
    run, (x, labels) = descent.init(model.weights(), jax.random.key(0)), model.data()
    data = jax.device_put((x, labels, np.ones(x.shape, bool)))

    def turn() -> Any:
        nonlocal run
        run, _ = jn.fit(descent, run, data, epochs=1, progress=False)
        return jax.block_until_ready(run.params)["tokens"]["w"]

    return Contender(turn, model.tokens)


def step_loop(model: Model) -> Contender:
    """A jitted, donating step, called from Python."""
    state, step = _start(model), jax.jit(partial(_step, model), donate_argnums=0)
    batches = list(
        zip(*(jnp.split(jnp.asarray(a), model.steps) for a in model.data()), strict=True)
    )

    def turn() -> Any:
        nonlocal state
        for batch in batches:
            state, _ = step(state, batch)
        return jax.block_until_ready(state)[0]["tokens"]["w"]

    return Contender(turn, model.tokens)


def scan(model: Model) -> Contender:
    """The same step in one jitted `scan`."""
    state = _start(model)
    steps = jax.jit(partial(lax.scan, partial(_step, model)), donate_argnums=0)
    batches = [jnp.asarray(a).reshape(model.steps, model.batch, -1) for a in model.data()]

    def turn() -> Any:
        nonlocal state
        state, _ = steps(state, batches)
        return jax.block_until_ready(state)[0]["tokens"]["w"]

    return Contender(turn, model.tokens)


def plain_loss(model: Model, params: Any, batch: Any) -> Any:
    """The model as it is usually written in JAX."""
    tokens, labels = batch
    x = params["tokens"]["w"][tokens]
    if model.mixed:  # `_dense` then rounds its input too
        params = jax.tree.map(lambda a: a.astype(jnp.bfloat16) if a.ndim > 1 else a, params)
    if model.layers:
        x += params["places"]["w"][None]
        for i in range(model.layers):
            x = _block(params[f"block_{i}"], x, model.heads)
        logits = _dense({"w": params["tokens"]["w"].T}, _norm(params["norm"], x))
    else:
        logits = _dense(params["head"], _lstm(params["lstm"], x))
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(float), labels).mean()


def _dense(params: Any, x: Array) -> Any:
    w, rows = params["w"], x.reshape(-1, x.shape[-1])  # faster than on three axes
    y = rows.astype(w.dtype) @ w + jnp.asarray(params.get("b", 0), w.dtype)
    return y.reshape(*x.shape[:-1], -1)


def _norm(params: Any, x: Array) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * params["scale"] + params["bias"]


def _block(params: Any, x: Array, heads: int) -> Any:
    mix, mlp = params["mix"], params["mlp"]
    qkv = _dense(mix["attention"]["qkv"], _norm(mix["norm"], x))
    q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * heads, -1), 3, 2)
    how: Any = "cudnn" if q.dtype == jnp.bfloat16 and jax.default_backend() == "gpu" else None
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=how)
    x += _dense(mix["attention"]["out"], mixed.reshape(x.shape))
    hidden = _dense(mlp["up"], _norm(mlp["norm"], x))
    return x + _dense(mlp["down"], hidden * (1 + lax.erf(hidden * 0.5**0.5)) / 2)


def _lstm(params: Any, x: Array) -> Any:
    def step(carry: Any, z: Array) -> Any:
        i, f, g, o = jnp.split((z + _dense({"w": params["u"]}, carry[0])).astype(x.dtype), 4, 1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros_like(x[:, 0])
    return lax.scan(step, (zeros, zeros), _dense(params, x.swapaxes(0, 1)))[1].swapaxes(0, 1)


def _optimizer() -> Any:
    return optax.adamw(RATE, weight_decay=DECAY)


def _start(model: Model) -> Any:
    params = jax.tree.map(jnp.array, model.weights())
    return params, _optimizer().init(params)


def _step(model: Model, state: Any, batch: Any) -> Any:
    params, moments = state
    grads = jax.grad(partial(plain_loss, model))(params, batch)
    updates, moments = _optimizer().update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), None
