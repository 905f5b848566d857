"""Convolution as matmuls on tiles. The backward rule is the tiling's transposes around two more."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import widen
from jaxnet.fast.apart import apart, transposed
from jaxnet.fast.costs import Route, cheapest
from jaxnet.fast.pixels import BATCH_LAST, CHANNELS_LAST, spread, swapped
from jaxnet.fast.pooling import PoolByEntries, first_max
from jaxnet.fast.tilings import Tiling
from jaxnet.layers.conv import Conv
from jaxnet.layers.pooling import MaxPool
from jaxnet.layers.windows import pair


@dataclass(frozen=True)
class TiledConv(Layer):
    """The twin of a `Conv`, and with `pooled` of the `MaxPool(2)` after it too.

    A tile then yields exactly one pooling window, so the unpooled image is never put together.
    Unless it `trains`, its backward rule must not be called.
    """

    plain: Conv
    order: str
    trains: bool
    pooled: bool = False

    @property
    def can_pool(self) -> bool:
        """Whether pooling pays, as it does where neighbouring outputs share most pixels."""
        dense = self.plain.stride == self.plain.dilation == (1, 1)
        return dense and min(pair(self.plain.kernel)) > 1 and not self.pooled

    def route(self, shape: tuple[int, ...]) -> Route:
        """The cheapest for images that have this `shape` with the channels last."""
        return cheapest(self.plain, shape, self.order, self.pooled, self.trains)

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        x, w = widen(x), params["w"]
        if tiling := self._tiling(x):
            y, saved = self._by_tiles(tiling, w, x)
        elif self.pooled and not self.trains:
            y, saved = self._swapped(self._pooled_by_xla(params, self._swapped(x), mode)), None
        else:
            y = self._swapped(self._unbiased.forward(params, self._swapped(x), mode)[0])
            y, saved = self._halve.forward({}, y, mode) if self.pooled else (y, None)
        return y + spread(params["b"], "c", self.order) if "b" in params else y, (x, saved)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, saved = saved
        if tiling := self._tiling(x):
            dparams, dx = self._by_tiles_backward(tiling, params["w"], saved, dy)
        else:
            dz = self._halve.backward({}, saved, dy)[1] if self.pooled else dy
            # dw reads x with the batch last, a copy that XLA would keep from the forward pass on.
            turned = x if self.order == BATCH_LAST else swapped(x, after=dz)
            dparams, dx = self._unbiased.backward(params, turned.swapaxes(0, 3), self._swapped(dz))
            dx = self._swapped(dx)
        if "b" in params:
            dparams["b"] = dy.sum([i for i, axis in enumerate(self.order) if axis != "c"])
        return dparams, dx

    def _tiling(self, x: Array) -> Tiling | None:
        return self.route(tuple(x.shape[self.order.index(axis)] for axis in CHANNELS_LAST)).tiling

    def _pooled_by_xla(self, params: Params, x: Array, mode: Mode) -> Array:
        """XLA makes one pass of the two. In jax 0.10 that pass loses a NaN, so it is put back."""
        z, window = self._unbiased.forward(params, x, mode)[0], (1, 2, 2, 1)
        spoilt = (0 * x).sum((1, 2, 3), keepdims=True) + (0 * params["w"]).sum()
        return lax.reduce_window(z, -np.inf, lax.max, window, window, "VALID") + spoilt  # type: ignore[no-any-return]

    def _by_tiles(self, tiling: Tiling, w: Array, x: Array) -> tuple[Array, Any]:
        (cut, mix, place), (groups, _, entries, _) = tiling, tiling.mix.shape
        u = jnp.einsum(f"goek,kcf->{self._mixed}", mix.astype(w.dtype), w.reshape(-1, *w.shape[2:]))
        u, tiles = u.reshape(groups, u.shape[1] * u.shape[2], -1), cut(x)
        z = self._times(u, self._columns(tiles, groups, entries * w.shape[2]))
        sizes = dict(zip(cut.target, tiles.shape, strict=True))
        sizes |= {"a": place.down.shape[2], "b": place.across.shape[2], "c": w.shape[3]}
        z, winner = place(z.reshape([sizes[axis] for axis in place.source])), None
        if self.pooled:
            z, winner = apart(lambda z: _pool(z, place.target), z)
        # Tiles are several times the image's size. Only where pooling keeps it small are they kept.
        return z, (u, tiles if self.pooled else x, winner)

    def _by_tiles_backward(
        self, tiling: Tiling, w: Array, saved: Any, dy: Array
    ) -> tuple[Params, Array]:
        (cut, mix, place), (u, tiles, winner) = tiling, saved
        sizes = dict(zip("goecf", (*mix.shape[:3], *w.shape[2:]), strict=True))
        if not self.pooled:
            tiles = cut(tiles, after=dy)
        else:
            dy = apart(lambda winner, dy: _unpool(winner, dy, place.target), winner, dy)
        dz = self._columns(place.transpose()(dy), len(u), sizes["o"] * sizes["f"])
        columns = self._columns(tiles, len(u), sizes["e"] * sizes["c"])
        if self.order == BATCH_LAST:
            du = jnp.einsum("gop,gep->goe", dz, columns)
        else:
            du = jnp.einsum("gpe,gpo->geo", columns, dz)
        du = du.reshape([sizes[axis] for axis in self._mixed])
        dw = jnp.einsum(f"goek,{self._mixed}->kcf", mix.astype(w.dtype), du)
        dtiles = self._times(transposed(u), dz)  # XLA is slow with a transposed left side
        return {"w": dw.reshape(w.shape)}, cut.transpose()(dtiles.reshape(tiles.shape))

    def _columns(self, tiles: Array, groups: int, length: int) -> Array:
        """A matrix for each group, with a column for each tile, or a row if channels are last."""
        return tiles.reshape(groups, *(length, -1) if self.order == BATCH_LAST else (-1, length))

    def _times(self, u: Array, columns: Array) -> Array:
        return u @ columns if self.order == BATCH_LAST else columns @ u

    def _swapped(self, images: Array) -> Array:
        return swapped(images) if self.order == BATCH_LAST else images

    @property
    def _mixed(self) -> str:
        """The mixed kernel's axes: group, output, feature, entry and channel."""
        return "gofec" if self.order == BATCH_LAST else "gecof"

    @property
    def _unbiased(self) -> Conv:
        return replace(self.plain, bias=False)

    @property
    def _halve(self) -> PoolByEntries:
        return PoolByEntries(MaxPool(2), self.order)


def _pool(windows: Array, order: str) -> tuple[Array, Array]:
    windows = jnp.moveaxis(windows, [order.index("a"), order.index("b")], [0, 1])
    return first_max([windows[a, b] for a, b in np.ndindex(2, 2)])


def _unpool(winner: Array, dy: Array, order: str) -> Array:
    winner, dy = (jnp.expand_dims(a, [order.index("a"), order.index("b")]) for a in (winner, dy))
    return jnp.where(
        winner == spread(np.arange(4, dtype=np.int8).reshape(2, 2), "ab", order), dy, 0
    )
