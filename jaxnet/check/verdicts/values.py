"""Whether another implementation computes the function's values: a reference, or a rule's own."""

import numpy as np

from jaxnet.check.access.compiled import Subject
from jaxnet.check.access.layout import Vector, largest_finite
from jaxnet.check.access.point import Point, point_as_run


def disagreement(as_run: Point, wide: Point) -> str:
    """How the reference or the differentiated function gives other values, if either does."""
    compiled, subject = as_run.compiled, as_run.compiled.subject
    if subject.reference:
        if wide is as_run:  # the reference does not run in float64
            args = compiled.tree(compiled.inputs.unpack(as_run.x))
            wide = point_as_run(Subject(subject.reference, subject.pullback), args, as_run.fixed)
        if words := _compare(as_run, wide.y, "the function's value differs from reference's"):
            return words
    if compiled.primal:
        values = as_run.value(compiled.primal, as_run.x)
        return _compare(as_run, values, _OTHER_FORWARD)
    return ""


def _compare(as_run: Point, other: Vector, words: str) -> str:
    """Two implementations must share half the digits, or differ as rounding the input does."""
    if len(other) != len(as_run.y):
        return f"{words}: their shapes differ"
    eps, inputs = as_run.compiled.eps, as_run.compiled.inputs
    gaps = np.where(other == as_run.y, 0, np.nan_to_num(np.abs(other - as_run.y), nan=np.inf))
    for leaf in as_run.compiled.outputs.leaves:
        gaps[leaf.span] -= eps**0.5 * largest_finite(as_run.y[leaf.span])
    if (gaps <= 0).all():
        return ""
    rng = np.random.default_rng(0)
    points = (as_run.x * (1 + 2 * eps * rng.uniform(-1, 1, len(as_run.x))) for _ in range(4))
    noise = max(largest_finite(as_run.output(inputs.rounded(x)) - as_run.y) for x in points)
    if gaps.max() <= 4 * (noise + eps * max(largest_finite(as_run.x), 1)):
        return ""
    worst = int(gaps.argmax())
    where = list(as_run.compiled.outputs.leaf_at(worst).index(worst)) or ""
    values = f"output{where} is {as_run.y[worst]:.6g} against {other[worst]:.6g}"
    return f"{words}: {values}"


_OTHER_FORWARD = "the function's value differs from the one that its fwd or jvp rule returns"
