"""The ways to write a convolution as matmuls.

    y = place(mix(w) · cut(x))

`cut` copies overlapping tiles out of the image, `mix` turns the kernel into matrices that act on
a tile, and `place` puts the products in their pixels. All three are constant linear maps.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from jaxnet.fast.pixels import BATCH_LAST, PixelMap
from jaxnet.layers.windows import Slide


class Tiling(NamedTuple):
    """The three maps. `mix` has the axes `(group, output, entry, kernel entry)`."""

    cut: PixelMap
    mix: np.ndarray
    place: PixelMap


def tilings(slides: tuple[Slide, Slide], order: str, pooled: bool) -> Iterator[Tiling]:
    """Every tiling for images in `order`. If `pooled`, `place` gives 2×2 windows as tiles."""
    for down, across in product(*(_schemes(slide, pooled) for slide in slides)):
        # A matmul wants its groups first, and the entries of a tile beside the channels.
        grouped = len(down.mix) > 1, len(across.mix) > 1
        if tiles := _TILES.get(grouped):
            tiles = f"ab{order}" if order == BATCH_LAST else tiles
            yield Tiling(
                PixelMap(down.cut, across.cut, order, tiles),
                np.kron(down.mix, across.mix),
                PixelMap(down.place, across.place, tiles, tiles if pooled else order),
            )


_TILES = {(False, False): "nhwabc", (True, False): "anhwbc", (True, True): "abnhwc"}


class _Scheme(NamedTuple):
    """A tiling along one axis."""

    cut: np.ndarray
    mix: np.ndarray
    place: np.ndarray


def _schemes(slide: Slide, pooled: bool) -> Iterator[_Scheme]:
    if not pooled:
        yield _direct(slide, 1, pooled)
    if slide.stride == slide.dilation == 1 < slide.size:
        yield (pairs := _direct(slide, 2, pooled))
        if slide.size == 3:
            yield _winograd(pairs)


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
    of_pixels = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.int8)
    of_kernel = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    of_products = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.int8)
    return _Scheme(
        cut=np.einsum("ge,etip->gtip", of_pixels, direct.cut),
        mix=of_kernel[:, None, None, :],
        place=np.einsum("ipot,og->ipgt", direct.place, of_products),
    )
