"""Checks at the public edge, where JAX would clamp, broadcast or cast in silence."""

import dataclasses
import inspect
import math
from abc import ABCMeta
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxnet.core.trees import Tree, is_array, is_inexact, is_traced, shapes


class Description(ABCMeta):
    """Metaclass of layers and losses. `jit` reuses the code that it compiled for an equal
    object, so everything that sets one apart must be in its fields, and be hashable."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__call__(*args, **kwargs)
        fields = {field.name: field for field in dataclasses.fields(made)}
        for name in (*vars(made), *fields):
            if name not in fields:
                raise TypeError(
                    f"{cls.__name__}.{name} is not a dataclass field: decorate the class with "
                    "@dataclass(frozen=True) and declare it there"
                )
            if not (fields[name].compare and made.__dataclass_params__.eq):
                raise TypeError(
                    f"{cls.__name__}.{name} is left out of ==, so jit would reuse the code for "
                    "another value of it: remove eq=False or compare=False"
                )
            try:
                hash(value := getattr(made, name))
            except TypeError:
                raise TypeError(
                    f"{cls.__name__}.{name} got {type(value).__name__}, expected a hashable "
                    "setting such as a number or a tuple; arrays belong in the parameters"
                ) from None
        return made

    @property
    def __signature__(cls) -> inspect.Signature:
        """The fields, for `help` and editors, which would otherwise show `__call__`'s arguments."""
        signature = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, expected an integer of at least {least}")


def require_number(name: str, value: object, least: float = -math.inf) -> None:
    """Refuse anything but a finite number of at least `least`."""
    if not isinstance(value, Real) or not math.isfinite(value) or float(value) < least:
        bound = f" of at least {least:g}" if least > -math.inf else ""
        advice = "; convert an array with float()" if isinstance(value, jax.Array) else ""
        raise ValueError(f"{name} is {value!r}, expected a finite number{bound}{advice}")


def count_examples(name: str, data: Tree) -> int:
    """The length that all the arrays in `data` share."""
    lengths = set()
    for place, leaf in enumerate(jax.tree.leaves(data)):
        if fault := _fault(leaf):
            raise fault[0](f"{name}{list(shapes(data))[place]} {fault[1]}")
        lengths.add(leaf.shape[0])
    if len(lengths) > 1:
        listing = ", ".join(f"{name}{path} has {shape[0]}" for path, shape in shapes(data).items())
        raise ValueError(f"expected arrays of the same length, but {listing} examples")
    if not any(lengths):
        raise ValueError(f"{name} has no examples, expected at least one")
    return int(lengths.pop())


def require_rows(x: Tree, y: Tree) -> Tree:
    """`y`, unless a layer has taken a batch `x` of single numbers for one example's features."""
    if add_an_axis(x) and (shape := np.shape(jax.tree.leaves(y)[0]))[:1] != x.shape:
        raise ValueError(
            f"x has shape {x.shape} and gives an output of shape {shape}, "
            f"expected one row for each example{add_an_axis(x)}"
        )
    return y


def add_an_axis(x: Tree) -> str:
    """The end of a message about an input `x`, if it has one axis where two are usual."""
    is_flat = is_array(x) and x.ndim == 1
    return "; if each example is one number, add an axis with x[:, None]" if is_flat else ""


def _fault(array: Any) -> tuple[type[Exception], str] | None:
    """Why this is no array of examples. Unless float64 is enabled, JAX wraps large integers."""
    if not is_array(array):
        return TypeError, (
            f"is of type {type(array).__name__}, expected a NumPy or JAX array; "
            "convert lists and data frames with np.asarray"
        )
    if array.ndim == 0:
        return ValueError, (
            "is a scalar, expected one row per example; "
            "give a single example a batch axis with [None]"
        )
    if not isinstance(array, np.ndarray):
        return None
    if isinstance(array, np.ma.MaskedArray):
        return ValueError, "is a masked array, expected a plain one; use .filled(value), or weights"
    if array.dtype.kind in "OSUMm" or not array.dtype.isnative:
        return TypeError, (
            f"has dtype {array.dtype}, expected real numbers in native byte order; convert "
            "it with astype, or class names to labels with np.unique(names, return_inverse=True)"
        )
    if (
        array.dtype.kind in "iu"
        and (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype
    ):
        for value in (array.min(initial=0), array.max(initial=0)):
            if value != value.astype(narrow):
                return ValueError, (
                    f"holds {value}, expected integers that fit in {narrow}; "
                    "convert it to floats, or enable float64"
                )
    return None


def require_finite(name: str, tree: Tree) -> None:
    """Name the first NaN or infinity. Traced leaves have no values yet, and pass."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_inexact(leaf) and not is_traced(leaf):
            values = np.asarray(leaf)
            if not (finite := np.isfinite(values)).all():
                index = first_false(finite)
                found = "NaN" if np.isnan(values[index]) else values[index]
                raise ValueError(
                    f"{name}{keystr(path)} holds {found} at index {index}, expected finite numbers"
                )


def first_false(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first false entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmin(mask), mask.shape))


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a terminal shows it as text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
