"""What else people pass than other numbers: flags, zeros, ignored labels and other layouts."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.check.access import strides
from jaxnet.check.access.adapters import NUMPY, is_float, is_tensor
from jaxnet.check.access.tensors import overlaps
from jaxnet.check.hunting.target import Target, like
from jaxnet.check.signatures import label_of
from jaxnet.core.trees import Tree, is_array, refill

IGNORED = -100
"""The label that PyTorch's losses, and many others, pass over."""

LAID_OUT = 4
"""The first so many tensors are tried in other layouts."""


class Variation(NamedTuple):
    """Other arguments. If they share memory, the screen, which works on copies, is blind."""

    kind: str
    when: str
    args: tuple[Tree, ...]
    shares_memory: bool = False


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
        values.flat[1::2] = IGNORED
        new = with_leaf(i, like(values, leaves[i]))
        yield Variation("ignored labels", f"{labels[i]} holds {IGNORED}", new)

    tensors = [i for i, leaf in enumerate(leaves) if is_tensor(leaf) and target.varies(leaf)]
    tensors = [i for i in tensors if is_float(leaves[i]) and leaves[i].numel() > 1][:LAID_OUT]
    for i in tensors:
        for words, layout, least_rank in strides.OF_INPUTS:
            if leaves[i].ndim >= least_rank:
                new = layout(leaves[i].detach()).requires_grad_(leaves[i].requires_grad)
                when = f"{labels[i]} is {words}"
                yield Variation("layouts", when, with_leaf(i, new), overlaps(new))
    for i, j in combinations(tensors, 2):
        if all(getattr(leaves[i], a) == getattr(leaves[j], a) for a in ("shape", "dtype")):
            when = f"{labels[i]} and {labels[j]} are one tensor"
            yield Variation("layouts", when, with_leaf(j, leaves[i]), True)


def _holds_signed_integers(leaf: Any) -> bool:
    if is_tensor(leaf):
        return not is_float(leaf) and leaf.is_signed() and leaf.numel() > 1
    return is_array(leaf) and getattr(leaf.dtype, "kind", "") == "i" and np.size(leaf) > 1
