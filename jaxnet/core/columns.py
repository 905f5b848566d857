"""The names of a data frame's columns, which its array no longer has."""

from typing import Any, TypeAlias

import jax
from jax.tree_util import keystr

from jaxnet.core.arrays import is_nested_list, is_plain
from jaxnet.core.trees import Tree
from jaxnet.core.validate import printable

Names: TypeAlias = tuple[str | int, ...]

Columns: TypeAlias = tuple[tuple[str, Names], ...]
"""For each frame in a batch, its place there, such as `[0]`, and its names in order."""

LISTED = 12
"""A message shows at most so many names."""


def columns_of(batch: Tree) -> Columns:
    """Those of the frames in `batch`."""
    leaves = [] if is_plain(batch) else jax.tree.leaves_with_path(batch, is_leaf=is_nested_list)
    return tuple((keystr(path), _names(a)) for path, a in leaves if hasattr(a, "columns"))


def require_columns(name: str, found: Columns, known: Columns, anywhere: bool = False) -> Columns:
    """Refuse frames with other columns than those `known`, and give all that are known after them.

    A frame is compared with the one in its place, or else with one that has some of its names. It
    may match one `anywhere`, if its place is a guess. Numbers say nothing of a column, unless the
    same ones come in another order.
    """
    by_place = dict(known)
    for place, names in found:
        if (anywhere or place not in by_place) and names in by_place.values():
            continue
        related = (theirs for _, theirs in known if not set(names).isdisjoint(theirs))
        expected = by_place.get(place) or next(related, names)
        are_named = all(any(isinstance(a, str) for a in side) for side in (names, expected))
        if names != expected and (are_named or set(names) == set(expected)):
            raise ValueError(
                printable(
                    f"{name} has the columns {_some(names)}, expected {_some(expected)}: "
                    f"{_difference(names, expected)}. To use other columns on purpose, pass arrays"
                )
            )
    return (*known, *(frame for frame in found if frame[0] not in by_place))


def _names(frame: Any) -> Names:
    names = getattr(frame, "column_names", None)  # Arrow's `columns` are the values
    names = names if isinstance(names, list) else frame.columns
    return tuple(name if type(name) is int else str(name) for name in names)


def _difference(names: Names, expected: Names) -> str:
    new, missing = ([a for a in x if a not in y] for x, y in ((names, expected), (expected, names)))
    faults = [f"{_some(a)} {how}" for a, how in ((new, "new"), (missing, "missing")) if a]
    return " and ".join(faults) or "they are in another order, or repeated"


def _some(names: Any) -> str:
    return f"{list(names[:LISTED])}" + f" and {len(names) - LISTED} more" * (len(names) > LISTED)
