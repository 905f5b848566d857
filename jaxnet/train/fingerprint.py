"""What makes a run this run, in values alone, so that it is recognised after a JAX upgrade.

Data are known by their digest and functions by their results on fixed probes. Those results are
stored in checkpoints, so the probes are part of the file format: changing one needs a new version.
"""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxnet.core.layer import Mode, Params
from jaxnet.core.trees import Tree, cast_like, float_info, is_inexact
from jaxnet.core.validate import count_examples
from jaxnet.objective import Batch, Objective
from jaxnet.train.descent import Descent
from jaxnet.train.devices import is_key, on_host
from jaxnet.train.file_format import digest
from jaxnet.train.objectives import AnyObjective, backpropagate, value
from jaxnet.train.run import Run
from jaxnet.train.storage import flatten

Fingerprint = dict[str, np.ndarray]

NOISE = np.random.RandomState(0).uniform(-1, 1, 4093).astype(np.float32)  # a frozen stream
TOLERANCE = 2e-4
"""The relative change in a probe's result that float32 rounding does not explain."""

SWEEP = np.geomspace(1e-12, 1e5, 64)
"""The sizes of the gradients that an optimiser is tried on."""


def fingerprint(descent: Descent, start: Run, data: Batch, validation: Batch | None) -> Fingerprint:
    """All that decides where `fit` goes from `start`."""
    count = count_examples("data", data)
    size = min(descent.batch_size or count, count)
    objective = descent.objective
    return {
        "start": tree_digest(jax.tree.map(_blank_floats, start)),
        "start_floats": np.array([_sketch(leaf) for leaf in _floats(start)]).reshape(-1, 16),
        "data": tree_digest(data),
        "validation": tree_digest(validation),
        "batch_size": np.array(size, np.int64),
        "l2": np.array(objective.l2 if isinstance(objective, Objective) else 0, np.float64),
        "objective": _probe_objective(objective, start, data, size, validation is not None),
        "optimizer": _probe_optimizer(descent.optimizer, start.params, -(-count // size)),
    }


def differences(saved: Fingerprint, now: Fingerprint, arrays: Tree) -> list[str]:
    """What differs. The coarsest floats in `arrays` set how much is put down to rounding."""
    eps = max((float(float_info(jnp.result_type(a)).eps) for a in _floats(arrays)), default=0)
    exact = "start", "data", "validation", "batch_size", "l2"
    found = [name for name in exact if not np.array_equal(saved[name], now[name])]
    if "start" not in found:  # JAX's normal draws differ in their last bits between releases
        same = _close(saved["start_floats"], now["start_floats"], max(2e-6, eps)).all()
        found += [] if same else ["start"]
    if found:  # the probes depend on all of these
        return found
    # Two points of three suffice: rounding may tip a unit over a ReLU's kink at the other.
    if _close(saved["objective"], now["objective"], max(TOLERANCE, 4 * eps)).all(1).sum() < 2:
        found.append("objective")
    if not _same_optimizer(saved["optimizer"], now["optimizer"]):
        found.append("optimizer")
    return found


def tree_digest(tree: Tree) -> np.ndarray:
    """The digest of the arrays as JAX sees them, so NumPy's float64 may equal JAX's float32."""
    arrays = {
        name: array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        for name, array in flatten(tree).arrays.items()
    }
    return np.frombuffer(digest(arrays), np.uint8)


def _probe_objective(
    objective: AnyObjective, start: Run, data: Batch, batch_size: int, evaluated: bool
) -> np.ndarray:
    """At three points near the start: the loss, gradient, next state and evaluation loss."""
    count = count_examples("data", data)
    data = jax.tree.map(lambda leaf: leaf if is_key(leaf) else on_host(leaf), data)

    def nudged(point: int, leaf: Any) -> np.ndarray:
        leaf = on_host(leaf)  # zeros would hide the layers before them; signs are kept
        noise = _noise(1000 * point, leaf.size).reshape(leaf.shape)
        return np.asarray(np.where(leaf == 0, noise / 8, leaf * (1 + noise / 4)), leaf.dtype)

    def sketches(size: int) -> np.ndarray:
        state, found = start.state, []  # it is handed on, so that its momentum shows
        for point in range(3):
            params = jax.tree.map(partial(nudged, point), start.params)
            batch = jax.tree.map(
                itemgetter((np.arange(size) * count // size + point) % count), data
            )
            with jax.default_matmul_precision("highest"):
                state, *rest = _results(objective, evaluated, params, batch, state, point)
            found.append([_sketch(result) for result in (state, *rest)])
        return np.array(found)

    try:
        return sketches(8)
    except (TypeError, ValueError):  # it is written for batches of one size
        return sketches(batch_size)


@partial(jax.jit, static_argnums=(0, 1))
def _results(
    objective: AnyObjective, evaluated: bool, params: Params, batch: Batch, state: Tree, seed: int
) -> tuple[Tree, ...]:
    key = jax.random.key(seed, impl="threefry2x32")
    (loss, next_state), grads = backpropagate(objective, params, batch, Mode(key, state, True))
    checked = value(objective, params, batch, Mode(key, state, False)) if evaluated else None
    return cast_like(next_state, state), loss, grads, checked


def _sketch(tree: Tree) -> np.ndarray:
    """Sixteen random sums of the floats in `tree`, which keep distances roughly as they are."""

    def weights(start: int, size: int) -> np.ndarray:
        noise = _noise(start, size).astype(np.float64)
        return np.asarray(noise + np.sign(noise))  # none is near zero

    sums = np.zeros(16)
    for index, leaf in enumerate(_floats(tree)):
        values = np.real(on_host(leaf)).ravel()
        rows = np.pad(values, (0, -values.size % 1024)).reshape(-1, 1024)
        columns = np.einsum("i,ij", weights(2048 + index, len(rows)), rows, dtype=np.float64)
        sums += (columns * weights(index, 1024)).reshape(-1, 16).sum(0)
    return sums


def _close(saved: np.ndarray, now: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether each sketch is within a relative `tolerance` of its twin."""
    saved, now = (np.nan_to_num(a, nan=0, posinf=0, neginf=0) for a in (saved, now))
    distance, size = (np.linalg.norm(a, axis=-1) for a in (saved - now, saved))
    return np.asarray(distance <= tolerance * size)


def _probe_optimizer(optimizer: Any, params: Params, steps_per_epoch: int) -> np.ndarray:
    """A weighted sum of each update, in two trials from a fresh state.

    In the first, gradients grow from tiny, where weight decay and ε show, to huge, where clipping
    does. The second follows the schedule: each early step, the middle of each early epoch, and
    then steps 1.4% apart.
    """
    epochs = np.arange(1024) * steps_per_epoch + steps_per_epoch // 2
    late = np.geomspace(1024, 2**30, 1024).round()
    steps = np.unique(np.concatenate([np.arange(1024), epochs, late]).clip(max=2**30))
    sizes = np.concatenate([SWEEP, np.ones(len(steps))]).astype(np.float32)
    skips = np.concatenate([0 * SWEEP, np.diff(steps, prepend=-1) - 1]).astype(np.int32)

    def updates(longest_axis: float) -> np.ndarray:
        def ones(leaf: Any) -> np.ndarray:
            return np.ones([int(min(n, longest_axis)) for n in np.shape(leaf)], np.float32)

        with jax.default_matmul_precision("highest"):
            return on_host(_updates(optimizer, jax.tree.map(ones, params), sizes, skips))

    try:
        return updates(2)  # the same tree, which masks go by, but tiny
    except (TypeError, ValueError):  # it holds arrays shaped like the parameters
        return updates(np.inf)


@partial(jax.jit, static_argnums=0)
def _updates(optimizer: Any, like: Params, sizes: Array, skips: Array) -> Array:
    flat, unravel = ravel_pytree(like)
    fresh = optimizer.init(like)
    fresh = cast_like(fresh, fresh)
    noise = jnp.asarray(1 + _noise(0, len(NOISE) + flat.size) / 2, jnp.float32)  # all positive

    def is_whole(leaf: Array) -> bool:
        return leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, jnp.integer)

    def step(carry: Any, inputs: Any) -> Any:
        (state, rising), (index, size, skip) = carry, inputs
        state = jax.tree.map(partial(lax.select, index == len(SWEEP)), fresh, state)
        # A step counter, whatever its name, is an integer that has risen and never fallen.
        state = jax.tree.map(
            lambda a, up: a + (skip * (up & (a > 0))).astype(a.dtype) if is_whole(a) else a,
            state,
            rising,
        )
        theta = lax.dynamic_slice_in_dim(noise, 7 * index % len(NOISE), flat.size)

        def bowl(params: Params) -> Array:  # on a parabola, a line search's cubic fit is noise
            return jnp.sum(size * jnp.cosh(ravel_pytree(params)[0]))

        params, grads = unravel(theta), unravel(size * jnp.sinh(theta))
        updates, new = optax.with_extra_args_support(optimizer).update(
            grads, state, params, value=bowl(params), grad=grads, value_fn=bowl
        )
        new = cast_like(new, state)
        rising = jax.tree.map(
            lambda up, a, b: up & (b >= a) if is_whole(a) else up, rising, state, new
        )
        return (new, rising), (ravel_pytree(updates)[0] * noise[: flat.size]).sum()

    rising = jax.tree.map(lambda _: jnp.array(True), fresh)
    inputs = jnp.arange(len(sizes)), sizes, skips
    return jnp.asarray(lax.scan(step, (fresh, rising), inputs)[1], jnp.float32)


def _same_optimizer(saved: np.ndarray, now: np.ndarray) -> bool:
    """Where a schedule nears zero, rounding is relative to the rates that came before."""
    both = np.nan_to_num(np.stack([saved, now]), nan=0, posinf=0, neginf=0).astype(np.float64)
    return all(
        (abs(a - b) <= TOLERANCE * abs(a) + 1e-6 * np.maximum.accumulate(abs(a))).all()
        for a, b in np.split(both, [len(SWEEP)], axis=1)
    )


def _noise(start: int, size: int) -> np.ndarray:
    return np.resize(np.roll(NOISE, -start), size)


def _floats(tree: Tree) -> list[Any]:
    return list(filter(is_inexact, jax.tree.leaves(tree)))


def _blank_floats(leaf: Any) -> Any:
    """Real floats keep only their shape and dtype."""
    real = is_inexact(leaf) and not np.iscomplexobj(leaf)
    return np.zeros((0, *np.shape(leaf)), jnp.result_type(leaf)) if real else leaf
