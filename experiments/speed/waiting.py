"""How long first calls take, each in a new process that has imported JAX and compiled nothing."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import pallas
from jax.test_util import check_grads

import jaxnet as jn
from experiments import style
from experiments.gpt import gpt
from experiments.speed.workloads import MAIN

Case = Callable[[], Iterator[str | None]]
"""It yields a name after each part that is to be timed, and None after any other."""


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def small_network() -> Iterator[str | None]:
    net, x = jn.chain(jn.Dense(16), jn.Relu(), jn.Dense(3)), _normal(200, 6)
    objective, labels = jn.Objective(net, jn.SoftmaxCrossEntropy()), x[:, :3].argmax(1)
    key = jax.random.key(0)
    yield None
    params = jax.block_until_ready(net.init(key, x))
    yield "6-16-3: init"
    jn.check_objective(objective, params, (x[:8], labels[:8]))
    yield "6-16-3: check_objective"
    descent = jn.Descent(objective, optax.adam(0.01), batch_size=20)
    jn.fit(descent, descent.init(params, key), (x, labels), epochs=1, progress=False)
    yield "6-16-3: fit"


def lenet() -> Iterator[str | None]:
    work, key = replace(MAIN["LeNet"], examples=60_000), jax.random.key(0)
    net, data = work.net(), work.data()
    yield None
    descent = jn.Descent(
        jn.Objective(net, jn.SoftmaxCrossEntropy()), optax.sgd(0.01), batch_size=64
    )
    jn.fit(descent, descent.init(net.init(key, data[0][:1]), key), data, epochs=1, progress=False)
    yield "LeNet: init and an epoch of 60,000"


def _softplus() -> tuple[Any, jax.Array]:
    f = jax.custom_vjp(lambda x: jnp.log1p(jnp.exp(x)))
    f.defvjp(lambda x: (f(x), x), lambda x, dy: (dy / (1 + jnp.exp(-x)),))
    return f, jax.device_put(_normal(4, 5))


def small_rule() -> Iterator[str | None]:
    f, x = _softplus()
    yield None
    jn.check_vjp(f, x)
    yield "a small rule: check_vjp"
    jn.check_vjp(f, x)
    yield "a small rule: check_vjp again"


def small_rule_by_jax() -> Iterator[str | None]:
    f, x = _softplus()
    yield None
    check_grads(f, (x,), order=1, modes=["rev"])
    yield "a small rule: check_grads"


def transformer() -> Iterator[str | None]:
    net, tokens = gpt(65, 16, 32, 1, 4), np.random.default_rng(0).integers(65, size=(2, 17))
    params = net.init(jax.random.key(0), tokens[:, 1:])
    yield None
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy())
    jn.check_objective(objective, params, (tokens[:, :-1], tokens[:, 1:]))
    yield "a one-block transformer: check_objective"


def long_attention() -> Iterator[str | None]:
    layer, x = jn.Attention(2, causal=True), _normal(1, 1024, 32)
    params = layer.init(jax.random.key(0), x)
    yield None
    jn.check_layer(layer, params, x)
    yield "attention at length 1,024: check_layer"


def faulty_kernel() -> Iterator[str | None]:
    """An RMS norm in Pallas, whose rule leaves out the term through the mean."""

    def launch(kernel: Any, *arrays: Any) -> Any:
        rows = pallas.BlockSpec((8, 256), lambda i: (i, 0))
        shape = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
        specs: Any = {"in_specs": [rows] * len(arrays), "out_specs": rows}
        return pallas.pallas_call(kernel, shape, grid=(8,), interpret=True, **specs)(*arrays)

    def scaled(x: Any, values: Any, out: Any) -> None:
        out[...] = values[...] * jax.lax.rsqrt((x[...] ** 2).mean(1, keepdims=True) + 1e-6)

    f = jax.custom_vjp(lambda x: launch(scaled, x, x))
    f.defvjp(lambda x: (f(x), x), lambda x, dy: (launch(scaled, x, dy),))
    yield None
    yield f"a faulty Pallas kernel: {jn.check_vjp(f, _normal(64, 256), raises=False).verdict}"


CASES: tuple[Case, ...] = (
    small_network,
    lenet,
    small_rule,
    small_rule_by_jax,
    transformer,
    long_attention,
    faulty_kernel,
)


def timed(case: Case) -> dict[str, float]:
    """The seconds that each named part takes."""
    jax.block_until_ready(jnp.arange(2) + 1)  # it starts the compiler
    seconds, began = {}, time.perf_counter()
    for name in case():
        if name:
            seconds[name] = time.perf_counter() - began
        began = time.perf_counter()
    return seconds


def main(rounds: int) -> None:
    """Print the median of each time."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        results = list(processes.map(timed, CASES * rounds))
    names = dict.fromkeys(name for result in results for name in result)
    rows = ([name, f"{np.median([r[name] for r in results if name in r]):.2f}"] for name in names)
    style.table(["first call", "seconds"], rows)
