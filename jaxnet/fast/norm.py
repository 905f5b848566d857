"""Batch normalisation of images, with the channels or the batch last.

Both rules centre x again, by a μ that waits for dy. Otherwise XLA would do that in the forward
pass, and keep the result beside x.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import Tree, widen
from jaxnet.fast.apart import apart
from jaxnet.layers.norm import BatchNorm


@dataclass(frozen=True)
class ChannelsLastNorm(BatchNorm):
    """The twin of a `BatchNorm` with the channels last."""

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        kept, *rest = saved
        return super().backward(params, (kept._replace(mean=_after(dy, kept.mean)), *rest), dy)


@dataclass(frozen=True)
class BatchLastNorm(Layer):
    """The twin of a `BatchNorm` with the batch last."""

    plain: BatchNorm

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        n = x[0].size
        if not mode.train or n == 1:  # running statistics are not worth a rule of their own
            y, saved = self.plain.forward(params, x.T, mode)
            return y.T, (saved, None)
        x = widen(x)
        mean = _sum(x) / n
        centred = x - _spread(mean)
        var = _sum(jnp.square(centred)) / n
        r = lax.rsqrt(var + float(self.plain.eps))
        y = centred * _spread(r * params["scale"]) + _spread(params["bias"])
        return y, ((x, mean, r), (mean, var * (n / (n - 1)), x.shape[-1]))

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        kept, moments = saved
        if moments is None:
            dparams, dx = self.plain.backward(params, kept, dy.T)
            return dparams, dx.T
        (x, mean, r), n = kept, dy[0].size
        centred = x - _spread(_after(dy, mean))
        dscale, dbias = _sum(dy * centred) * r, _sum(dy)
        dx = dy - _spread(dbias / n) - centred * _spread(dscale * r / n)
        return {"scale": dscale, "bias": dbias}, dx * _spread(r * params["scale"])

    def next_state(self, state: Tree, saved: Any) -> Tree:
        return self.plain.next_state(state, saved)  # both end `saved` with the batch's moments


def _after(dy: Array, mean: Array) -> Array:
    return apart(lambda mean: mean, mean, after=dy)  # type: ignore[no-any-return]


def _sum(x: Array) -> Array:
    return x.sum((1, 2, 3))


def _spread(per_channel: Array) -> Array:
    return per_channel[:, None, None, None]
