"""Attention by blocks of queries, so that memory grows with the length and not its square.

The backward pass makes a block's weights again, by the whole softmax. From a saved ln Σe^s they
would not sum to 1, since at large scores that rounds to the largest one.
Since y = p·v, softmax's Σⱼ dpⱼ·pⱼ is dy·y. A causal block reads no keys far beyond its queries.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.batches import scan_batches
from jaxnet.core.container import StandIn
from jaxnet.core.layer import Mode, Params
from jaxnet.core.trees import Tree, times, widen
from jaxnet.layers.attention import softmax_parts
from jaxnet.layers.sequences import mask_for

BLOCK = 128
"""Queries at a time. Their scores against a thousand keys fit in a core's own cache."""

GPU_BLOCK = 256
"""The same on a GPU, which takes every example and head together."""

STRETCHES = 8
"""Blocks are compiled in at most this many loops, each for the keys up to its own end."""

_INNER = "if,jf->ij"


class _Group(NamedTuple):
    """One example's part for one head of keys and values.

    Attributes:
        q: The queries, with the axes `(head, place, feature)`.
        k, v: The keys and values, with the axes `(place, feature)`.
        mask: Which places are not padding, or None.
        row_keys: Dropout's keys, by head and place, or None.
    """

    q: Array
    k: Array
    v: Array
    mask: Array | None
    row_keys: Array | None


@dataclass(frozen=True)
class BlockedAttend(StandIn):
    """The twin of an `Attend`. A sequence that fits in one block gets the plain rules."""

    on_gpu: bool = False

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        if x.shape[1] <= self._block:
            return self.plain.forward(params, x, mode)  # type: ignore[no-any-return]
        q, k, v = self.plain.split(mode.narrow(widen(x)))
        mask, row_keys = mask_for(self, x, mode), self.plain.row_keys(q, mode)
        groups = _Group(
            _by_group(q),
            _by_group(k),
            _by_group(v),
            None if mask is None else mask.repeat(k.shape[2], 0),
            None if row_keys is None else lax.collapse(row_keys, 0, 2),
        )
        y = self._map(self._attend, groups)
        return self.plain.join(_by_place(y, len(x))).astype(x.dtype), (groups, y)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        if dy.shape[1] <= self._block:
            return self.plain.backward(params, saved, dy)  # type: ignore[no-any-return]
        groups, y = saved
        batch, (_, heads, length, size) = len(dy), y.shape
        dy = _by_group(widen(dy).reshape(batch, length, -1, heads, size))
        along = (dy * y).sum(-1, keepdims=True)
        each = groups, dy.astype(groups.q.dtype), along
        dq, dk, dv = self._map(lambda args: self._attend_backward(*args), each)
        parts = dq * size**-0.5, dk.mT * size**-0.5, dv.mT
        return {}, self.plain.join(*(_by_place(part, batch) for part in parts))

    @property
    def _block(self) -> int:
        return GPU_BLOCK if self.on_gpu else BLOCK

    def _map(self, f: Callable[[Tree], Tree], groups: Tree) -> Tree:
        return jax.vmap(f)(groups) if self.on_gpu else lax.map(f, groups)

    def _attend(self, group: _Group) -> Array:
        def block(_: None, take: Callable[[Array], Array], s: Array, keep: Any) -> Any:
            powers, total = softmax_parts(s)
            return None, times(powers * keep, group.v[: s.shape[-1]]) / total

        return self._over_blocks(block, lambda end: None, group)[1]  # type: ignore[no-any-return]

    def _attend_backward(self, group: _Group, dy: Array, along: Array) -> Any:
        """dq, and the transposes of dk and dv, for which only a block's q and dy are transposed."""

        def block(sums: Any, take: Callable[[Array], Array], s: Array, keep: Any) -> Any:
            (dk, dv), k, v = sums, group.k[: s.shape[-1]], group.v[: s.shape[-1]]
            p = jnp.divide(*softmax_parts(s))
            dp = times(take(dy), v, _INNER) * keep - take(along)
            ds = p * (dp - (dp * p).sum(-1, keepdims=True))  # what rounding left of the mean
            return (dk + times(take(group.q).T, ds), dv + times(take(dy).T, p * keep)), times(ds, k)

        length, size = group.k.shape
        sums, dq = self._over_blocks(
            block, lambda end: (jnp.zeros((size, end), along.dtype),) * 2, group
        )
        padded = jax.tree.map(lambda a: jnp.pad(a, [(0, 0), (0, length - a.shape[1])]), sums)
        return dq, *map(sum, zip(*padded, strict=True))

    def _over_blocks(
        self, block: Callable[..., Any], start: Callable[[int], Tree], group: _Group
    ) -> tuple[list[Tree], Tree]:
        """Scan `block(carry, take, scores, keep) -> (carry, rows)`, and give each stretch's carry.

        `take` gives the block's rows of an array by head and place. The rows come back joined.
        """
        heads, length, size = group.q.shape

        def stretch(first: int, last: int) -> tuple[Tree, Tree]:
            end = last if self.plain.causal else length

            def step(carry: Tree, offset: Array | int, count: int) -> tuple[Tree, Tree]:
                def take(a: Array) -> Array:
                    return lax.collapse(lax.dynamic_slice_in_dim(a, first + offset, count, 1), 0, 2)

                s = times(take(group.q), group.k[:end], _INNER) * size**-0.5
                places = jnp.tile(first + offset + jnp.arange(count), heads)
                if self.plain.causal:
                    s = jnp.where(jnp.arange(end)[None] <= places[:, None], s, -jnp.inf)
                if group.mask is not None:
                    s = jnp.where(group.mask[places, None] & group.mask[None, :end], s, -jnp.inf)
                keep = 1.0
                if group.row_keys is not None:
                    keep = self.plain.keep(take(group.row_keys), length, s.dtype)[:, :end]
                carry, rows = block(carry, take, s, keep)
                return carry, jax.tree.map(
                    lambda a: a.reshape(heads, count, -1).swapaxes(0, 1), rows
                )

            return scan_batches(step, start(end), last - first, self._block)

        span = self._block * -(-length // (self._block * STRETCHES))
        edges = [*range(0, length, span), length]
        carries, rows = zip(*(stretch(*pair) for pair in pairwise(edges)), strict=True)
        return list(carries), jax.tree.map(lambda *a: jnp.concatenate(a).swapaxes(0, 1), *rows)


def _by_group(a: Array) -> Array:
    """Merge the axes of examples and groups, and put that of places last but one."""
    return lax.collapse(jnp.moveaxis(a, 1, -2), 0, 2)


def _by_place(a: Array, batch: int) -> Array:
    """The inverse of `_by_group`."""
    return jnp.moveaxis(a.reshape(batch, -1, *a.shape[1:]), -2, 1)
