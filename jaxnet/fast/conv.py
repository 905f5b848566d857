"""Convolution of batch-last images as matmuls.

    y = place(mix(w) · cut(x))

`cut` copies overlapping tiles out of the image, `mix` turns the kernel into matrices that act on
a tile, and `place` puts the products in their pixels. All three are constant linear maps, so the
backward rule is their transposes around two more matmuls.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import widen
from jaxnet.fast.apart import apart, transposed
from jaxnet.fast.pixels import PixelMap
from jaxnet.fast.pooling import first_max
from jaxnet.layers.conv import Conv
from jaxnet.layers.windows import Slide, pair

WINOGRAD_CHANNELS = 24
"""From this many channels in and out, Winograd's cheaper products repay its additions."""

THIN = 32
"""A matmul with a side shorter than this waits for memory, so it may as well do more sums."""


@dataclass(frozen=True)
class BatchLastConv(Layer):
    """The twin of a `Conv`, and with `pooled` of the `MaxPool(2)` after it too.

    A tile then yields exactly one pooling window, so the unpooled image is never put together.
    """

    plain: Conv
    pooled: bool = False

    @property
    def can_pool(self) -> bool:
        """Whether pooling pays, as it does where neighbouring outputs share most pixels."""
        dense = self.plain.stride == self.plain.dilation == (1, 1)
        return dense and min(pair(self.plain.kernel)) > 1 and not self.pooled

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        w = params["w"]
        cut, mix, place = self._plan(w, x)
        groups, outputs, entries, _ = mix.shape
        channels, features = w.shape[2:]

        u = jnp.einsum("goek,kcf->gofec", mix, w.reshape(-1, channels, features))
        u = u.reshape(groups, outputs * features, entries * channels)
        tiles = cut(widen(x)[None, None])
        z = u @ tiles.reshape(groups, entries * channels, -1)
        z = place(z.reshape(place.down.shape[2], place.across.shape[2], features, *tiles.shape[3:]))
        y, winner = apart(_pool, z) if self.pooled else (z[0, 0], None)
        if "b" in params:
            y += params["b"][:, None, None, None]
        return y, (x, u, tiles, winner)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        w, (x, u, tiles, winner) = params["w"], saved
        cut, mix, place = self._plan(w, x)
        groups, outputs, entries, _ = mix.shape
        channels, features = w.shape[2:]

        dz = apart(_unpool, winner, dy) if self.pooled else dy[None, None]
        dz = place.transpose()(dz).reshape(groups, outputs * features, -1)
        du = jnp.einsum("gop,gep->goe", dz, tiles.reshape(groups, entries * channels, -1))
        du = du.reshape(groups, outputs, features, entries, channels)
        dparams = {"w": jnp.einsum("goek,gofec->kcf", mix, du).reshape(w.shape)}
        if "b" in params:
            dparams["b"] = dy.sum((1, 2, 3))
        dtiles = transposed(u) @ dz  # XLA is slow with a transposed left side
        return dparams, cut.transpose()(dtiles.reshape(tiles.shape))[0, 0]

    def _plan(self, w: Array, x: Array) -> tuple[PixelMap, np.ndarray, PixelMap]:
        """`cut`, `mix` and `place` for these shapes."""
        slides = self.plain.slides(x.shape)
        dense = all(s.stride == s.dilation == 1 for s in slides)
        if dense and w.shape[:2] == (3, 3) and min(w.shape[2:]) >= WINOGRAD_CHANNELS:
            down, across = (_winograd(_direct(s, 2, self.pooled)) for s in slides)
        else:
            thin = dense and min(math.prod(w.shape[:3]), w.shape[3]) < THIN
            down, across = (
                _direct(s, 2 if self.pooled or (thin and s.size > 1) else 1, self.pooled)
                for s in slides
            )
        mix = np.kron(down.mix, across.mix).astype(w.dtype)
        return PixelMap(down.cut, across.cut), mix, PixelMap(down.place, across.place)


class _Scheme(NamedTuple):
    """A convolution along one axis. `mix` has the axes `(group, output, entry, kernel entry)`."""

    cut: np.ndarray
    mix: np.ndarray
    place: np.ndarray


def _direct(slide: Slide, outputs: int, pooled: bool) -> _Scheme:
    """Each tile holds the pixels that some neighbouring outputs need.

    With one output this is im2col. Two share most of their pixels, so fewer are copied.
    """
    tiles = slide.count // outputs if pooled else -(-slide.count // outputs)
    needs = np.arange(outputs)[:, None] * slide.stride + np.arange(slide.size) * slide.dilation
    offsets = np.unique(needs)[:, None]
    pixels = offsets + np.arange(tiles) * outputs * slide.stride - slide.before
    made = np.arange(outputs)[:, None] + np.arange(tiles) * outputs
    wanted = made if pooled else np.arange(slide.count)[None]
    return _Scheme(
        cut=pixels[:, :, None, None] == np.arange(slide.length),
        mix=needs[None, :, None, :] == offsets,
        place=wanted[:, :, None, None] == made,
    )


def _winograd(direct: _Scheme) -> _Scheme:
    """Winograd's F(2, 3): two outputs of a three-entry kernel from four products, not six."""
    of_pixels = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    of_kernel = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    of_products = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
    return _Scheme(
        cut=np.einsum("ge,etip->gtip", of_pixels, direct.cut),
        mix=of_kernel[:, None, None, :],
        place=np.einsum("ipot,og->ipgt", direct.place, of_products),
    )


def _pool(windows: Array) -> tuple[Array, Array]:
    return first_max([windows[a, b] for a, b in np.ndindex(2, 2)])


def _unpool(winner: Array, dy: Array) -> Array:
    return jnp.where(
        winner[None, None] == np.arange(4, dtype=np.int8).reshape(2, 2, 1, 1, 1, 1),
        dy[None, None],
        0,
    )
