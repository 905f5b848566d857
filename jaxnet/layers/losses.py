"""Losses. Each gives one value per example, computed in at least float32."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.loss import Loss
from jaxnet.core.trees import float_info, is_traced, widen
from jaxnet.layers.targets import binary_targets, class_targets, classes, real_targets

FLOOR = 1e-30
"""Below this probability, ln z continues along its tangent. So a probability of 0 costs a finite
70.08 and still has a gradient, which clipping would take away. float16's floor is 2⁻¹⁴."""


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """L = meanᵢ (yᵢ − tᵢ)² over k outputs, so dy = dL · 2(y − t) / k."""

    def check_target(self, y: Array, target: Array) -> None:
        real_targets(target, y.shape)

    def forward(self, y: Array, target: Array) -> tuple[Array, Any]:
        error = widen(y) - _like(y, real_targets(target, y.shape))
        return _total(error**2) / error[0].size, (y, error)

    def backward(self, saved: Any, dlosses: Array) -> Array:
        y, error = saved
        return scaled(dlosses, 2 * error / error[0].size, y)


@dataclass(frozen=True)
class SoftmaxCrossEntropy(Loss):
    """L = −Σᵢ tᵢ·ln pᵢ with p = softmax(y), so dy = dL · (p·Σt − t), where Σt is 1.

    Targets are labels counted from 0, or rows of probabilities.
    """

    takes = "scores"

    def check_target(self, y: Array, target: Array) -> None:
        class_targets(target, y.shape)

    def forward(self, y: Array, target: Array) -> tuple[Array, Any]:
        losses, (wanted, top, total) = self.losses(y, target)
        return losses, (y, jnp.exp(widen(y) - top) / total, wanted)

    def losses(self, y: Array, target: Array) -> tuple[Array, Any]:
        """The losses, and the targets with each row's largest logit and Σe^(y − largest)."""
        z = widen(y)
        wanted, top = classes(target, z), z.max(-1, keepdims=True)  # any shift gives the same p
        total = jnp.exp(z - top).sum(-1, keepdims=True)
        logs = wanted.pick(z) - top - jnp.log(total)
        return -_total(_times(wanted.t, logs)), (wanted, top, total)

    def backward(self, saved: Any, dlosses: Array) -> Array:
        y, p, wanted = saved
        return scaled(dlosses, wanted.add(p * wanted.t.sum(-1, keepdims=True), -wanted.t), y)


@dataclass(frozen=True)
class SigmoidCrossEntropy(Loss):
    """L = Σᵢ ln(1 + eʸⁱ) − tᵢ·yᵢ, the binary cross-entropy of σ(y), so dy = dL · (σ(y) − t)."""

    takes = "scores"

    def check_target(self, y: Array, target: Array) -> None:
        binary_targets(target, y.shape)

    def forward(self, y: Array, target: Array) -> tuple[Array, Any]:
        z, t = widen(y), _like(y, binary_targets(target, y.shape))
        # The same expression from either side of 0, arranged so that nothing overflows.
        tail = jnp.log1p(jnp.exp(jnp.where(z > 0, -z, z)))
        return _total(tail + _times(jnp.where(z > 0, 1 - t, -t), z)), (y, t)

    def backward(self, saved: Any, dlosses: Array) -> Array:
        y, t = saved
        z = widen(y)  # σ(z) − t would cancel where σ(z) rounds to 1
        return scaled(dlosses, (1 - t) * lax.logistic(z) - t * lax.logistic(-z), y)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """L = −Σᵢ tᵢ·ln yᵢ on probabilities y, so dy = −dL · t / y.

    Targets are labels counted from 0, or rows of probabilities. See `FLOOR` for y = 0.
    """

    takes = "distribution"

    def check_target(self, y: Array, target: Array) -> None:
        class_targets(target, y.shape)

    def forward(self, y: Array, target: Array) -> tuple[Array, Any]:
        z = _probabilities(self, y)
        wanted = classes(target, z)
        spoilt = 0 * z.sum(-1, keepdims=True)  # an output that is NaN must show, whatever the label
        return -_total(wanted.t * _log(wanted.pick(z) + spoilt, _floor(y))), (y, z, wanted)

    def backward(self, saved: Any, dlosses: Array) -> Array:
        y, z, wanted = saved
        slope = -wanted.t / jnp.maximum(wanted.pick(z), _floor(y))
        return scaled(dlosses, wanted.add(0 * z, slope), y)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """L = −Σᵢ tᵢ·ln yᵢ + (1 − tᵢ)·ln(1 − yᵢ), so dy = dL · ((1 − t) / (1 − y) − t / y).

    Outputs are probabilities. See `FLOOR` for y = 0 and y = 1.
    """

    def check_target(self, y: Array, target: Array) -> None:
        binary_targets(target, y.shape)

    def forward(self, y: Array, target: Array) -> tuple[Array, Any]:
        z, t = _probabilities(self, y), _like(y, binary_targets(target, y.shape))
        return -_total(t * _log(z, _floor(y)) + (1 - t) * _log(1 - z, _floor(y))), (y, z, t)

    def backward(self, saved: Any, dlosses: Array) -> Array:
        y, z, t = saved
        slope = (1 - t) / jnp.maximum(1 - z, _floor(y)) - t / jnp.maximum(z, _floor(y))
        return scaled(dlosses, slope, y)


def _like(y: Array, target: Array) -> Array:
    return jnp.asarray(target, jnp.promote_types(jnp.result_type(y), jnp.float32))


def _total(terms: Array) -> Array:
    """Each example's sum over its outputs."""
    return terms.sum(tuple(range(1, terms.ndim)))


def scaled(dlosses: Array, slope: Array, y: Array) -> Array:
    """Each example's slope times its incoming gradient, in the dtype of `y`."""
    dy = jnp.expand_dims(dlosses, range(1, slope.ndim)) * slope
    return dy.astype(jnp.result_type(y))


def _times(t: Array, log: Array) -> Array:
    """t·log, with 0·ln 0 = 0, so that a logit of −∞ can rule a class out."""
    return t * jnp.where((t == 0) & jnp.isinf(log), 0, log)


def _floor(y: Array) -> float:
    return max(FLOOR, float(float_info(y.dtype).tiny))


def _log(z: Array, floor: float) -> Array:
    low = z < floor
    return jnp.log(jnp.where(low, floor, z)) + jnp.where(low, z / floor - 1, 0)


def _probabilities(loss: Loss, y: Array) -> Array:
    """`y`, which must lie from 0 to 1. Under `jit`, where nothing can raise, the rest is NaN."""
    z = widen(y)
    outside = (z < 0) | (z > 1 + 4 * float(float_info(y.dtype).eps))
    known = lax.stop_gradient(z)  # the values, even under `jax.grad`
    if not is_traced(outside) and outside.any():
        raise ValueError(
            f"{type(loss).__name__} got the output {known[outside][0]:g}, expected probabilities "
            "from 0 to 1; for logits use SoftmaxCrossEntropy or SigmoidCrossEntropy"
        )
    z -= jnp.maximum(known - 1, 0)  # what rounding left just above 1 counts as 1
    return z * jnp.where(outside, jnp.nan, 1)
