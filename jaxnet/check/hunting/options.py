"""What else people pass than other numbers: flags, zeros, ignored labels and other layouts."""

import sys
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.check.access.adapters import NUMPY, is_float, is_tensor
from jaxnet.check.hunting.target import Target, like
from jaxnet.check.signatures import label_of
from jaxnet.core.trees import Tree, is_array, refill

IGNORED = -100
"""The label that PyTorch's losses, and many others, pass over."""

LAID_OUT = 4
"""The first so many tensors are tried in other layouts."""


class Variation(NamedTuple):
    """Other arguments. If they `share` memory, a screen would not see what is special."""

    kind: str
    when: str
    args: tuple[Tree, ...]
    share: bool = False


def variations(target: Target) -> Iterator[Variation]:
    """The example with one leaf changed, in each way that applies."""
    leaves = jax.tree.leaves(target.args)
    labels = [label_of(target.names, path) for path, _ in jax.tree.leaves_with_path(target.args)]

    def with_leaf(place: int, new: Any) -> tuple[Tree, ...]:
        return tuple(refill(target.args, [*leaves[:place], new, *leaves[place + 1 :]]))

    for i, leaf in enumerate(leaves):
        if isinstance(leaf, bool):
            yield Variation("flags", f"{labels[i]} is {not leaf}", with_leaf(i, not leaf))
        elif type(leaf) in (int, float) and leaf and not target.varies(leaf):
            yield Variation("options of 0", f"{labels[i]} is 0", with_leaf(i, 0 * leaf))

    # Labels come last, by custom. Anywhere else, such a number would index out of bounds.
    signed = [i for i, leaf in enumerate(leaves) if _holds_signed_integers(leaf)]
    for i in signed[-1:] if signed and IGNORED in target.glimpse.integers else ():
        values = NUMPY.take(leaves[i])
        values.flat[values.size // 2] = IGNORED
        new = with_leaf(i, like(values, leaves[i]))
        yield Variation("ignored labels", f"{labels[i]} holds {IGNORED}", new)

    tensors = [i for i, leaf in enumerate(leaves) if is_tensor(leaf) and target.varies(leaf)]
    tensors = [i for i in tensors if is_float(leaves[i]) and leaves[i].numel() > 1][:LAID_OUT]
    for i in tensors:
        for words, layout, least_rank in _LAYOUTS:
            if leaves[i].ndim >= least_rank:
                new = layout(leaves[i].detach()).requires_grad_(leaves[i].requires_grad)
                when = f"{labels[i]} is {words}"
                yield Variation("layouts", when, with_leaf(i, new), layout is _expanded)
    for i, j in combinations(tensors, 2):
        if all(getattr(leaves[i], a) == getattr(leaves[j], a) for a in ("shape", "dtype")):
            when = f"{labels[i]} and {labels[j]} are one tensor"
            yield Variation("layouts", when, with_leaf(j, leaves[i]), share=True)


def _holds_signed_integers(leaf: Any) -> bool:
    if is_tensor(leaf):
        return not is_float(leaf) and leaf.is_signed() and leaf.numel() > 1
    return is_array(leaf) and getattr(leaf.dtype, "kind", "") == "i" and np.size(leaf) > 1


def _transposed(x: Any) -> Any:
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def _by_columns(x: Any) -> Any:
    return x.mT.contiguous().mT


def _chunk(x: Any) -> Any:
    return sys.modules["torch"].cat([-x, x], -1).chunk(2, -1)[1]


def _spaced(x: Any) -> Any:
    return sys.modules["torch"].stack([x, -x], -1)[..., 0]


def _expanded(x: Any) -> Any:
    return x[:1].clone().expand(x.shape)


_LAYOUTS: tuple[tuple[str, Callable[[Any], Any], int], ...] = (
    ("stored with its first two axes swapped", _transposed, 2),
    ("stored with its last two axes swapped", _by_columns, 3),
    ("a chunk of a wider tensor", _chunk, 2),
    ("every other entry of a longer tensor", _spaced, 1),
    ("expanded along its first axis", _expanded, 1),
)
