"""Whether another implementation computes the function's values: a reference, or a rule's own."""

import numpy as np

from jaxnet.check.access.compiled import Subject
from jaxnet.check.access.layout import Vector
from jaxnet.check.access.point import Site, largest_finite, own_site
from jaxnet.check.reports.report import Row


def disagreement(name: str, own: Site, sharp: Site) -> Row | None:
    """A wrong row, if the reference or the differentiated function gives other values."""
    machine, subject = own.machine, own.machine.subject
    if subject.reference:
        if sharp is own:  # the reference does not run in float64
            args = machine.tree(machine.inputs.unpack(own.x))
            sharp = own_site(Subject(subject.reference, subject.pullback), args, own.fixed)
        if row := _compare(name, own, sharp.y, "the function's value differs from reference's"):
            return row
    if machine.primal:
        values = machine.output(own.x, own.fixed, machine.primal)
        return _compare(name, own, values, _OTHER_FORWARD)
    return None


def _compare(name: str, own: Site, other: Vector, words: str) -> Row | None:
    """Two implementations must share half the digits, or differ as rounding the input does."""
    if len(other) != len(own.y):
        return Row("wrong", name, leaf="output", hint=f"{words}: their shapes differ")
    eps, inputs = own.machine.eps, own.machine.inputs
    gaps = np.where(other == own.y, 0, np.nan_to_num(np.abs(other - own.y), nan=np.inf))
    for leaf in own.machine.outputs.leaves:
        gaps[leaf.span] -= eps**0.5 * largest_finite(own.y[leaf.span])
    if (gaps <= 0).all():
        return None
    rng = np.random.default_rng(0)
    points = (own.x * (1 + 2 * eps * rng.uniform(-1, 1, len(own.x))) for _ in range(4))
    noise = max(largest_finite(own.output(inputs.rounded(x)) - own.y) for x in points)
    if gaps.max() <= 4 * (noise + eps * max(largest_finite(own.x), 1)):
        return None
    worst = int(gaps.argmax())
    where = list(own.machine.outputs.leaf_at(worst).index(worst)) or ""
    values = f"output{where} is {own.y[worst]:.6g} against {other[worst]:.6g}"
    return Row("wrong", name, leaf="output", hint=f"{words}: {values}")


_OTHER_FORWARD = "the function's value differs from the one that its fwd or jvp rule returns"
