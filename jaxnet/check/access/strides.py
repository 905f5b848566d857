"""An array's numbers in the other layouts that programs make of them, in NumPy or PyTorch."""

from collections.abc import Callable
from functools import partial

from jaxnet.check.access.adapters import Array, adapter_of

Layout = Callable[[Array], Array]


def chunk(array: Array, axis: int = -1) -> Array:
    """The second half of an array that is twice as long on one axis."""
    both, length = adapter_of(array).xp.concat([-array, array], axis=axis), array.shape[axis]
    return both[..., length:] if axis else both[length:]


def spaced(array: Array) -> Array:
    """Every other entry of a longer one."""
    return adapter_of(array).xp.stack([array, -array], axis=-1)[..., 0]


def swapped(array: Array, last: int = -1) -> Array:
    """Stored with one axis and the one before it exchanged, if it has them."""
    xp, order = adapter_of(array).xp, list(range(array.ndim))
    if array.ndim <= -last:
        return array
    order[last - 1], order[last] = order[last], order[last - 1]
    turned = xp.permute_dims(array, order)
    return xp.permute_dims(xp.reshape(xp.reshape(turned, (-1,)), turned.shape), order)


def expanded(array: Array, axes: tuple[int, ...] | None = None) -> Array:
    """Its first entries along some axes, or along all, in every place and stored once."""
    cut = range(array.ndim) if axes is None else [axis % array.ndim for axis in axes]
    first = array[tuple(slice(1 if axis in cut else None) for axis in range(array.ndim))]
    return adapter_of(array).xp.broadcast_to(1 * first, array.shape)


OF_COTANGENTS: tuple[tuple[str, Layout, int], ...] = (
    ("not contiguous, but a slice of longer rows, as torch.cat sends it", chunk, 2),
    ("not contiguous, but transposed", swapped, 2),
    ("not contiguous, but has two axes swapped, as for heads", partial(swapped, last=-2), 3),
    ("not contiguous, but every other entry, as stack sends it", spaced, 1),
    ("the end of a longer array, as torch.cat sends it", partial(chunk, axis=0), 1),
)
"""Each with its words, and the fewest axes for which it is another layout."""

EXPANSIONS: tuple[Layout, ...] = (
    expanded,
    partial(expanded, axes=(-1,)),
    partial(expanded, axes=(0,)),
)

OF_INPUTS: tuple[tuple[str, Layout, int], ...] = (
    ("stored with its last two axes swapped", swapped, 2),
    ("stored with the two axes before its last swapped", partial(swapped, last=-2), 3),
    ("a chunk of a wider tensor", chunk, 2),
    ("every other entry of a longer tensor", spaced, 1),
    ("expanded along its first axis", EXPANSIONS[2], 1),
)
