"""The words that several parts of a report share."""

import math
from collections.abc import Iterable, Iterator

from jaxnet.check.access.compiled import Compiled
from jaxnet.check.access.layout import Leaf

IGNORED = "dy is ignored: the rule gives the same for any incoming gradient"
ALL_ZERO = "the rule gives only zeros: this gradient is dropped, or lost to overflow or saturation"
MASK = "the true gradient is zero where the rule is wrong: a missing mask?"
ZEROS = "the rule gives zero where it is wrong: a term or a case is missing"
TRANSPOSED = "the gradient is transposed"
BLIND_AUTODIFF = "autodiff agrees with the rule, but the function's own values do not"


def listed(names: Iterable[str], most: int | None = None) -> str:
    """As in "a, b and c". Those after the `most` are counted."""
    names = list(names)
    if most and len(names) > most + 1:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def percent(share: float) -> str:
    """A finite share, to two digits."""
    return f"{float(f'{100 * share:.2g}'):g}%"


def axes_named(axes: tuple[int, ...]) -> str:
    """As in "axes 1 and 2"."""
    return f"{'axes' if len(axes) > 1 else 'axis'} {listed(map(str, axes))}"


def not_finite(value: float, dtype: object, wider: object = None) -> str:
    """For a rule that gives this value, though not in the dtype `wider`, if that is given."""
    what = "NaN" if math.isnan(value) else "infinity"
    if wider:
        return f"the rule gives {what} in {dtype} but not in {wider}: an overflow or underflow"
    return f"the rule gives {what} where the slope is finite: look for an overflow, 0/0 or 0·∞"


def only_as_run(wider: object, dtype: object, hint: str) -> str:
    """For a fault that a wider dtype does not have."""
    return f"the formula is right in {wider}, but not in {dtype}" + f": {hint}" * bool(hint)


def not_linear(what: str, how: str) -> str:
    return (
        f"the rule is not linear in dy: it is right for one, but {what} when that one comes {how}"
    )


def last_block(start: str, other: str = "") -> str:
    return f"the last block is all zeros, from {start}: is a remainder skipped{other}?"


def factor(value: float, doubt: float, known: Iterable[tuple[int, str]], several: bool) -> str:
    """For a rule that gives `value ± doubt` times the true gradient, in one entry or `several`."""

    def near(number: float) -> bool:
        return abs(value - number) <= doubt * min(1, abs(number))

    if value == 1:
        return ""
    if near(-1):
        return "the sign is flipped"
    for n, name in known:
        if n > 1 and near(n):
            return f"too large by a constant factor of {n}, which is {name}: a sum for a mean?"
        if n > 1 and near(1 / n):
            return f"too small by a constant factor of {n}, which is {name}: a mean for a sum?"
    if not (several or near(2) or near(0.5)):  # any one number is a multiple of another
        return ""
    digits = 3 + max(0, -math.floor(math.log10(abs(value - 1))))
    digits = min(digits, max(2, math.ceil(math.log10(abs(value) / doubt)) + 1))
    return f"off by a constant factor: the rule gives {value:.{digits}g} times the true gradient"


def counts(leaf: Leaf, compiled: Compiled, batch_size: int | None) -> Iterator[tuple[int, str]]:
    """The numbers that a gradient may have been averaged over. A 2 could be anything."""
    leaves = compiled.inputs.leaves + compiled.outputs.leaves
    if batch_size:
        yield batch_size, "the batch size"
    for n in () if batch_size else sorted({a.shape[0] for a in leaves if a.shape} - {2}):
        yield n, "the length of a leading axis (the batch size?)"
    for n in {a.shape[i] // size for a in leaves for i, size in aligned(leaf, a.shape)} - {2}:
        yield n, "how many heads or rows share each entry"


def aligned(leaf: Leaf, shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The axes of `shape` along which the leaf may be broadcast or grouped, with its own length."""
    padded = ((1,) * len(shape) + leaf.shape)[len(leaf.shape) :]
    yield from ((i, n) for i, n in enumerate(padded) if 0 < n < shape[i] and shape[i] % n == 0)
