"""What the function's values must be like before a gradient can be judged."""

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.compiled import Subject
from jaxnet.check.access.site import Site, site_in
from jaxnet.check.access.sizes import count_of, distance, entry_of, size
from jaxnet.check.slopes import precision
from jaxnet.check.verdicts.rooms import slack

REPEATS = 2
"""How often the function is called again to see that it gives the same values."""


def obstacle(site: Site) -> str:
    """Why no gradient can be judged here, if so."""
    if not site.compiled.outputs.size:
        return "there is nothing to check: no output is a float"
    if not site.is_finite and count_of(site.on, "isnan", site.x):
        return "the input holds NaN. Check at a finite point"
    if not site.is_finite and (count_of(site.on, "isnan", site.y) or not site.finite_outputs):
        return "the function's value is NaN or infinite here. Check at a point inside its domain"
    return ""


def randomness(site: Site) -> str:
    """Why the values vary too much from call to call, if they do.

    Sums in no fixed order vary by a few roundings, which is noise like any other.
    """
    noise = max(distance(site.on, site.output(site.x), site.y).length for _ in range(REPEATS))
    room = slack(site.eps) / 2
    if noise <= room * site.height.length:
        return ""
    moved = precision.roughness(site, precision.COARSE, np.random.default_rng(0))
    if noise <= room * moved.slope:  # the outputs are small beside their terms
        return ""
    return "the function gives different values on each call. Fix its random key or seed"


def disagreement(as_run: Site, wide: Site) -> str:
    """How the reference or the differentiated function gives other values, if either does."""
    compiled, subject = as_run.compiled, as_run.compiled.subject
    if subject.reference:
        if wide is as_run:  # the reference runs in no wider dtype
            args, twin = (
                compiled.tree(as_run.arguments()),
                Subject(subject.reference, subject.pullback),
            )
            wide = site_in(twin.compiled(args, as_run.fixed), args, as_run.fixed, as_run.on)
        if words := difference(as_run, wide.y, "the function's value differs from reference's"):
            return words
    if compiled.primal:
        return difference(as_run, as_run.value(compiled.primal), _OTHER_FORWARD)
    return ""


def difference(site: Site, other: Arrays, words: str) -> str:
    """Two implementations must share half the digits, or differ as rounding the input does."""
    on, eps = site.on, site.eps
    if [np.prod(a.shape) for a in other] != [np.prod(a.shape) for a in site.y]:
        return f"{words}: their shapes differ"
    worst = [
        (gap - eps**0.5 * size(on, [y]).peak, leaf.number, place)
        for leaf, y, theirs in zip(site.compiled.outputs.leaves, site.y, other, strict=True)
        if leaf.size
        for gap, place in [on.numbers(_worst_gap, y, theirs)]
    ]
    gap, number, place = max(worst)
    if gap <= 0:
        return ""
    rng = np.random.default_rng(0)
    points = (site.moved(site.nudge(rng), 2 * eps) for _ in range(4))
    noise = max(distance(on, site.output(x), site.y).peak for x in points)
    if gap <= 4 * (noise + eps * max(size(on, site.x).peak, 1)):
        return ""
    leaf = site.compiled.outputs.leaves[number]
    ours, theirs = (entry_of(on, values[number], place) for values in (site.y, other))
    where = list(leaf.index(leaf.span.start + place)) or ""
    return f"{words}: output{where} is {ours:.6g} against {theirs:.6g}"


def _worst_gap(on: Adapter, first: Array, second: Array) -> tuple[Array, Array]:
    xp = on.xp
    first, second = (xp.reshape(on.working(a), (-1,)) for a in (first, second))
    gaps = xp.nan_to_num(xp.where(first == second, 0.0, xp.abs(first - second)), nan=np.inf)
    return xp.max(gaps), xp.argmax(gaps)


_OTHER_FORWARD = "the function's value differs from the one that its fwd or jvp rule returns"
