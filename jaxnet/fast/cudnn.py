"""Attention by cuDNN's fused kernels, forward and backward, which store no scores."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.fast.kernels import transformable
from jaxnet.layers.sequences import mask_for, masked


def widest_head() -> int:
    """The most features that cuDNN takes in a head on this machine's GPUs, or 0 without any.

    Without CUDA even tracing its attention raises, so this cannot be left to the compiler.
    """
    cards = jax.local_devices()
    if "cuda" not in cards[0].client.platform_version:
        return 0
    return min(_WIDEST_HEADS.get(int(float(card.compute_capability)), 0) for card in cards)


_WIDEST_HEADS = {8: 128, 9: 256, 10: 128, 11: 128, 12: 128}
"""By major compute capability. Only on Hopper does the backward kernel take more than 128."""


@dataclass(frozen=True)
class CudnnAttend(StandIn):
    """The twin of an `Attend`. What cuDNN does not take goes to the twin `otherwise`."""

    otherwise: Layer

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        if not self._suits(x, mode):
            y, saved = self.otherwise.forward(params, x, mode)
            return y, (None, saved)
        mask = mask_for(self, x, mode)

        def fast(mask: Array | None, x: Array) -> tuple[Array, Any]:
            if mode.train:
                return jax.vjp(partial(self._attend, mask), x)
            return self._attend(mask, x), None  # this kernel keeps no statistics

        y, pull = transformable(fast, self._plain_forward, mask, x)
        return y, ((mask, x, pull), None)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        own, other = saved
        if own is None:
            return self.otherwise.backward(params, other, dy)

        def fast(mask: Array | None, x: Array, pull: Any, dy: Array) -> Any:
            pull = jax.vjp(partial(self._attend, mask), x)[1] if pull is None else pull
            return pull(dy)[0], None

        return {}, transformable(fast, self._plain_backward, *own, dy)[0]

    def _plain_forward(self, mask: Array | None, x: Array) -> Array:
        return self.otherwise.forward({}, x, Mode(mask=mask))[0]  # type: ignore[no-any-return]

    def _plain_backward(self, mask: Array | None, x: Array, _: Any, dy: Array) -> Array:
        saved = self.otherwise.forward({}, x, Mode(mask=mask))[1]
        return self.otherwise.backward({}, saved, dy)[1].astype(x.dtype)  # type: ignore[no-any-return]

    def _suits(self, x: Array, mode: Mode) -> bool:
        size = x.shape[2] // (self.heads + 2 * self.kv_heads)
        return (
            x.dtype in (jnp.bfloat16, jnp.float16)
            and x.shape[1] % 2 == 0
            and size % 8 == 0
            and size <= widest_head()
            and not (mode.train and self.dropout)
        )

    def _attend(self, mask: Array | None, x: Array) -> Array:
        """A mask for the scores would be square. So padding is moved to the end, and counted."""
        if mask is None:
            return self._fused(x, None)
        order = jnp.argsort(~mask, axis=1, stable=True)[..., None]
        packed = jnp.take_along_axis(masked(mask, x), order, 1)
        y = self._fused(packed, mask.sum(1, dtype=jnp.int32))
        return masked(mask, jnp.take_along_axis(y, jnp.argsort(order, axis=1), 1))  # type: ignore[no-any-return]

    def _fused(self, x: Array, lengths: Array | None) -> Array:
        q, k, v = self.plain.split(x)
        y = jax.nn.dot_product_attention(
            lax.collapse(q, 2, 4),
            k,
            v,
            is_causal=self.causal,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            implementation="cudnn",
        )
        return lax.collapse(y, 2)
