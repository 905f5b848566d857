"""Normalisation. Statistics are taken and kept in at least float32."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import FloatLayer, LayerError, Mode, Params, checked, parameter_dtype
from jaxnet.core.trees import Tree, cast_like, mismatch, widen
from jaxnet.core.validate import require_number
from jaxnet.layers.initializers import filled
from jaxnet.layers.sequences import mask_for


class _Saved(NamedTuple):
    x: Array
    mean: Array
    r: Array

    @property
    def normal(self) -> Array:
        """x̂."""
        return (self.x - self.mean) * self.r


@dataclass(frozen=True, kw_only=True)
class _Norm(FloatLayer):
    """What the norms share: y = x̂·scale + bias, with x̂ = (x − μ)·r and r = 1 / √(σ² + eps).

    They save x, μ and r. x̂ would be one more array of the input's size, and always in float32.
    """

    eps: float = 1e-5

    def __post_init__(self) -> None:
        require_number(f"{type(self).__name__}: eps", self.eps)
        if self.eps <= 0:
            raise LayerError(self, f"eps is {self.eps!r}, expected a positive number")

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise LayerError(self, f"the input has shape {x.shape}, expected (batch, features)")

    def init(self, key: Array, x: Array) -> Params:
        x = checked(self, x)
        values = {"scale": 1, "bias": 0} if self._has_bias() else {"scale": 1}
        return {name: filled(a, x.shape[-1:], parameter_dtype(x)) for name, a in values.items()}

    def mixed_operands(self, params: Params, x: Array, mode: Mode) -> tuple[Params, Array]:
        return params, x

    def _has_bias(self) -> bool:
        return True

    def _normalise(
        self, params: Params, x: Array, mode: Mode, mean: Array, var: Array
    ) -> tuple[Array, _Saved]:
        saved = _Saved(x, _spread(mean, x), lax.rsqrt(_spread(var, x) + float(self.eps)))
        y = saved.normal * _spread(params["scale"], x)
        y = y + _spread(params["bias"], x) if self._has_bias() else y
        return y.astype(mode.dtype or jnp.result_type(x, *params.values())), saved


@dataclass(frozen=True, kw_only=True)
class LayerNorm(_Norm):
    """y = x̂·scale + bias, where x̂ = (x − μ)·r, r = 1 / √(σ² + eps), and μ, σ² span the last axis.

    With g = dy·scale, dx = r·(g − mean g − x̂·mean(g·x̂)). dscale = Σ dy·x̂ and dbias = Σ dy.
    """

    bias: bool = True

    def _has_bias(self) -> bool:
        return self.bias

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        return self._normalise(params, x, mode, *_moments(x, (-1,)))

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        normal, r = saved.normal, saved.r
        g = widen(dy) * _spread(params["scale"], dy)
        dx = r * (g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True))
        return _dparams(params, normal, dy), dx


@dataclass(frozen=True, kw_only=True)
class RmsNorm(_Norm):
    """y = x̂·scale, where x̂ = x·r, r = 1 / √(mean x² + eps), and the mean spans the last axis.

    With g = dy·scale, dx = r·(g − x̂·mean(g·x̂)), and dscale = Σ dy·x̂.
    """

    def _has_bias(self) -> bool:
        return False

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        square = jnp.square(widen(x)).mean(-1, keepdims=True)
        return self._normalise(params, x, mode, jnp.zeros_like(square), square)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        normal, r = saved.normal, saved.r
        g = widen(dy) * _spread(params["scale"], dy)
        return _dparams(params, normal, dy), r * (g - normal * (g * normal).mean(-1, keepdims=True))


@dataclass(frozen=True, kw_only=True)
class BatchNorm(_Norm):
    """y = x̂·scale + bias, where x̂ = (x − μ)·r, r = 1 / √(σ² + eps), and μ, σ² are per feature.

    dscale = Σ dy·x̂ and dbias = Σ dy. In training, μ and σ² are those of the batch's n values
    (examples × pixels, without padding), so dx = r·scale·(dy − dbias / n − x̂·dscale / n). In
    evaluation they are the running statistics in `mode.state`, so dx = r·scale·dy, as it is at
    padding. A single value has no spread, so training treats a batch of one as evaluation does.

    The running statistics average the batches' means and unbiased variances. A batch weighs as
    much as it has examples, times `momentum` for each step since. So the first batch replaces
    the starting values, and a short last batch counts for little.
    """

    momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("BatchNorm: momentum", self.momentum, least=0)
        if self.momentum > 1:
            raise LayerError(self, f"momentum is {self.momentum!r}, expected a number from 0 to 1")

    def init_state(self, params: Params) -> Tree:
        self.check_params(params, params.get("scale", jnp.ones(1)))
        shape, dtype = jnp.shape(params["scale"]), parameter_dtype(params["scale"])
        mean, var = filled(0, shape, dtype), filled(1, shape, dtype)
        return {"mean": mean, "var": var, "weight": jnp.zeros((), dtype)}

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        n: Any = math.prod(x.shape[:-1])
        real, moments = None, None
        if mode.train and n > 1:
            examples: Any = len(x)
            if (mask := mask_for(self, x, mode) if x.ndim > 2 else None) is not None:
                real = jnp.expand_dims(mask, range(2, x.ndim))
                n = mask.sum(dtype=parameter_dtype(x)) * math.prod(x.shape[2:-1])
                examples, n = mask.any(1).sum() * (n > 1), jnp.maximum(n, 1)
            mean, var = _moments(x, tuple(range(x.ndim - 1)), real, n)
            if real is not None and mode.state is not None:  # one real value is a batch of one
                pairs = zip((mean, var), self._running(params, mode.state), strict=True)
                mean, var = (jnp.where(n > 1, own.ravel(), running) for own, running in pairs)
                real &= n > 1
            moments = mean.ravel(), var.ravel() * (n / (n - 1 + (n == 1))), examples
        else:
            mean, var = self._running(params, mode.state)
        y, kept = self._normalise(params, x, mode, mean, var)
        return y, (kept, real, n, moments)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        kept, real, n, moments = saved
        normal, r = kept.normal, kept.r
        dparams = _dparams(params, normal, dy)
        if moments is not None:  # μ and σ² depend on x too, apart from padding
            g = dy - _spread(dparams["bias"] / n, dy) - normal * _spread(dparams["scale"] / n, dy)
            dy = g if real is None else jnp.where(real, g, dy)
        return dparams, r * _spread(params["scale"], dy) * dy

    def next_state(self, state: Tree, saved: Any) -> Tree:
        *_, moments = saved
        if moments is None:
            return state
        mean, var, examples = moments
        weight = float(self.momentum) * state["weight"] + examples
        share = examples / (weight + (weight == 0))
        mean = (1 - share) * state["mean"] + share * mean
        var = (1 - share) * state["var"] + share * var
        return cast_like({"mean": mean, "var": var, "weight": weight}, state)

    def cannot_learn_from(self, x: Array) -> str | None:
        if math.prod(x.shape[:-1]) > 1:
            return None
        return (
            f"a batch of shape {x.shape} has a single value for each feature, and so no spread to "
            "normalise by; use a batch size of at least 2, or LayerNorm"
        )

    def _running(self, params: Params, state: Tree) -> tuple[Array, Array]:
        if state is None:
            raise LayerError(
                self,
                "the mode has no state, expected running statistics: pass the whole run to "
                "predict or evaluate, or call with Mode(state=run.state)",
            )
        if problem := mismatch("state", state, self.init_state(params)):
            raise LayerError(self, problem)
        return widen(state["mean"]), widen(state["var"])


def _moments(
    x: Array, axes: tuple[int, ...], real: Any = None, n: Any = None
) -> tuple[Array, Array]:
    """μ and σ² of the n `real` values, or of all. Two passes, since mean(x²) − μ² would cancel."""

    def mean_of(a: Array) -> Array:
        if real is None:
            return a.mean(axes, keepdims=True)
        return jnp.asarray(jnp.where(real, a, 0).sum(axes, keepdims=True) / n)

    mean = mean_of(x := widen(x))
    return mean, mean_of(jnp.square(x - mean))


def _spread(per_feature: Array, x: Array) -> Array:
    """`per_feature` with as many axes as `x`."""
    return lax.broadcast_to_rank(per_feature, x.ndim)


def _dparams(params: Params, normal: Array, dy: Array) -> Params:
    examples = tuple(range(dy.ndim - 1))
    dparams = {"scale": (dy * normal).sum(examples), "bias": widen(dy).sum(examples)}
    return {name: dparams[name] for name in params}
