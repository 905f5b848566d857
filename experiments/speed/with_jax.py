"""The peer in plain JAX: a jitted Flax model with optax, in Python loops and in a `scan`."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import Array, lax

import jaxnet as jn
from experiments.speed.workloads import Workload


class Model(nn.Module):
    """A jaxnet network as it is usually written in Flax, with the same names."""

    layer: Any
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        ys = [x]
        for name, child in self.layer.children:
            given = x if type(self.layer) is jn.Sum else ys[-1]
            ys.append(_apply(child, given, train, name=name, dtype=self.dtype))
        if type(self.layer) is jn.Sum:
            return sum(ys[2:], ys[1])
        return x + ys[-1] if type(self.layer) is jn.Residual else ys[-1]


def _apply(layer: Any, x: Any, train: bool, **common: Any) -> Any:
    match layer:
        case jn.Dense():
            return nn.Dense(layer.features, **common)(x)
        case jn.Conv():
            settings = layer.features, layer.kernel, layer.stride, layer.padding
            return nn.Conv(*settings, use_bias=layer.bias, **common)(x)
        case jn.BatchNorm():
            return nn.BatchNorm(not train, momentum=layer.momentum, **common)(x)
        case jn.Relu():
            return nn.relu(x)
        case jn.MaxPool():
            return nn.max_pool(x, layer.window, layer.window)  # type: ignore[no-untyped-call]
        case jn.MeanPool():  # over the whole image
            return x.mean((1, 2))
        case jn.Flatten():
            return x.reshape(len(x), -1)
    return Model(layer, **common)(x, train)


def _model(work: Workload) -> Model:
    return Model(work.net(), "bfloat16" if work.mixed else None)


def in_flax_terms(params: Any) -> Any:
    """jaxnet's parameters or state under Flax's names."""
    if not isinstance(params, dict):
        return jax.numpy.array(params)
    names = {"w": "kernel", "b": "bias"}
    return {names.get(k, k): in_flax_terms(part) for k, part in params.items() if k != "weight"}


def loss(work: Workload, params: Any, stats: Any, x: Array, labels: Array) -> Any:
    """The training loss, and batch norm's next statistics with the number of right answers."""
    variables = {"params": params, "batch_stats": stats}
    y, changed = _model(work).apply(variables, x, True, mutable=["batch_stats"])
    total, right = _score(y, labels)
    return total / len(x), (changed.get("batch_stats", stats), right)


class Flax:
    """The interfaces of `Jaxnet`. Without training, it takes `reach` examples at a time."""

    def __init__(self, work: Workload, reach: int = 256, unroll: int = 1) -> None:
        self.work, self.reach, self.data = work, reach, jax.device_put(work.data())
        self._rng, optimizer = np.random.default_rng(2), getattr(optax, work.optimizer)(work.rate)
        params, stats = in_flax_terms(work.weights()), work.net().init_state(work.weights())
        self.state = params, in_flax_terms(stats), optimizer.init(params)

        def output(params: Any, stats: Any, x: Array) -> Any:
            return _model(work).apply({"params": params, "batch_stats": stats}, x, False)

        def step(state: Any, batch: Any) -> Any:
            params, stats, moments = state
            (value, (stats, right)), grads = jax.value_and_grad(partial(loss, work), has_aux=True)(
                params, stats, *batch
            )
            updates, moments = optimizer.update(grads, moments)
            return (optax.apply_updates(params, updates), stats, moments), (value, right)

        def scanned(state: Any, data: Any, order: Array) -> Any:
            return lax.scan(
                lambda s, rows: step(s, self._rows(data, rows)), state, order, unroll=unroll
            )

        self._output = jax.jit(output)
        self._score = jax.jit(lambda p, s, x, labels: _score(output(p, s, x), labels))
        self._step = jax.jit(lambda *a: _without_count(step(*a)), donate_argnums=0)
        self._scan = jax.jit(lambda *a: scanned(*a)[0])
        self._watched_step, self._watched_scan = jax.jit(step, donate_argnums=0), jax.jit(scanned)

    def predict(self, x: Any) -> Any:
        if len(x) <= self.reach:
            return self._output(*self.state[:2], x).block_until_ready()
        return np.concatenate([self._output(*self.state[:2], part) for part in self._parts(x)])

    def evaluate(self) -> float:
        parts = zip(*map(self._parts, self.data), strict=True)
        scores = jax.device_get([self._score(*self.state[:2], *part) for part in parts])
        return float(np.sum(scores, 0)[0]) / self.work.examples

    def steps(self, batches: Any, watched: bool = False) -> Any:
        step, log = self._watched_step if watched else self._step, []
        for batch in batches:
            self.state, row = step(self.state, batch)
            log.append(row)
        return jax.block_until_ready(self.state)[0]["head"]["bias"]

    def epoch(self, watched: bool = False) -> Any:
        """On a CPU, NumPy gathers each batch."""
        by_numpy = self.work.batch < self.work.examples and jax.default_backend() == "cpu"
        data = jax.device_get(self.data) if by_numpy else self.data
        return self.steps((self._rows(data, rows) for rows in self._order()), watched)

    def watched_epoch(self) -> Any:
        return self.epoch(watched=True), self.evaluate()

    def stream(self, batches: list[Any]) -> Any:
        return self.steps(batches)

    def _parts(self, array: Any) -> list[np.ndarray]:
        return np.split(np.asarray(array), range(self.reach, len(array), self.reach))

    def _order(self) -> np.ndarray:
        rows = np.arange(self.work.examples, dtype=np.int32)
        return self._rng.permutation(rows).reshape(-1, self.work.batch)

    def _rows(self, data: Any, rows: Any) -> Any:
        return data if self.work.batch == self.work.examples else [a[rows] for a in data]


class Scan(Flax):
    """An epoch is one jitted `scan`, which gathers each batch by an order from NumPy."""

    def epoch(self, watched: bool = False) -> Any:
        if watched:
            self.state, _ = self._watched_scan(self.state, self.data, self._order())
        else:
            self.state = self._scan(self.state, self.data, self._order())
        return self.steps([])


def _score(y: Array, labels: Array) -> tuple[Array, Array]:
    losses = optax.softmax_cross_entropy_with_integer_labels(y.astype(float), labels)
    return losses.sum(), (y.argmax(1) == labels).sum()


def _without_count(result: Any) -> Any:
    state, (value, _) = result
    return state, value
