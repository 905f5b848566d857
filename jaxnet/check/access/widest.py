"""The same site in a wider dtype, where the function is still the same function."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnet.check.access.adapters import Arrays
from jaxnet.check.access.compiled import DOUBLE, SINGLE, Compiled, widened
from jaxnet.check.access.site import Site, site_in
from jaxnet.check.access.sizes import count_of, difference, distance, size
from jaxnet.check.attempts import Refusal, optional, skip
from jaxnet.check.programs import jaxprs, loops
from jaxnet.check.slopes import precision
from jaxnet.core.programs.primitives import Trait
from jaxnet.core.trees import Tree

GAIN = 64
"""A wider run must be this many times as precise as the user's to be worth having."""

Way = tuple[Any, Any]
"""The dtypes to trace in and to run in. None keeps the user's own trace."""


def widest(as_run: Site, args: Tree, *, with_rule: bool = True, thrifty: bool = False) -> Site:
    """The site at the best precision to be had or, if `thrifty`, at the next one that pays.

    A way that also runs the rule is preferred. If there is no way, this is `as_run` itself.
    """
    found, refusals, subject = [], [], as_run.compiled.subject
    if subject.draws and subject.reference:  # nothing would show that it drew the same numbers
        return as_run
    for way in _thrifty_ways(as_run) if thrifty else _ways(as_run):
        try:
            if wide := _site(as_run, args, way):
                runs_rule = with_rule and _runs_rule(as_run, wide, args)
                found.append(replace(wide, runs_rule=runs_rule))
                if runs_rule or thrifty or not with_rule:
                    return found[-1]
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals and not found:
        skip("a run in a wider dtype", refusals[0])
    return found[0] if found else as_run


def _ways(as_run: Site) -> Iterator[Way]:
    """The best first."""
    compiled = as_run.compiled
    half, jaxpr = compiled.eps > SINGLE, compiled.function.jaxpr
    if compiled.eps == DOUBLE and not (compiled.subject.reference or loops.iterates(jaxpr)):
        return  # there is no precision to gain, and no loop to bound
    # A trace in half precision has rounded its constants, but another would draw other numbers.
    if half and not _draws(as_run):
        yield np.float32, np.float64
    yield None, np.float64
    yield np.float64, np.float64
    if half and not jaxpr:
        yield np.float32, np.float32


def _thrifty_ways(as_run: Site) -> Iterator[Way]:
    """float32 does for half precision. float64 is slow, and pays only for autodiff's gradient."""
    compiled, jaxpr = as_run.compiled, as_run.compiled.function.jaxpr
    if compiled.eps > SINGLE and not _draws(as_run):
        yield np.float32, np.float32
    if compiled.subject.reference:
        yield from [(None, np.float64), (np.float64, np.float64)]
    elif jaxpr and compiled.eps > DOUBLE and not jaxprs.holds(jaxpr, Trait.KERNEL):
        yield None, np.float64


def _draws(site: Site) -> bool:
    jaxpr = site.compiled.function.jaxpr
    return jaxpr is not None and jaxprs.holds(jaxpr, Trait.RANDOM)


def _site(as_run: Site, args: Tree, way: Way) -> Site | None:
    """The site that a way leads to, if that is the same function and more precise."""
    traced_in, runs_in = way
    compiled = as_run.compiled.widened(traced_in, runs_in)
    is_traced = compiled.source.function.jaxpr is not None
    if not is_traced and traced_in != runs_in:
        return None  # code without a trace runs in the dtype that it is given
    if is_traced and runs_in == np.float32 and compiled.eps > SINGLE:
        return None  # it rounds to half precision whatever it is given
    wide = site_in(compiled, args, widened(as_run.fixed, runs_in), as_run.on)
    if as_run.compiled.subject.reference:  # its values are compared later, for a row of their own
        return wide
    return _if_same(as_run, wide, ran_anew=traced_in is not None)


def _runs_rule(as_run: Site, wide: Site, args: Tree) -> bool:
    """Whether the rule runs there, and as finely. Only its own function can show the latter."""
    compiled = wide.compiled
    if not (compiled.rule and compiled.subject.reference) or (
        compiled.rule.jaxpr and compiled.wide
    ):
        return bool(compiled.rule)
    with optional("the rule in a wider dtype"):
        own = Compiled(compiled.subject, compiled.args, compiled.fixed, compiled.wide)
        return bool(_if_same(as_run, site_in(own, args, wide.fixed, wide.on), ran_anew=True))
    return False


def _if_same(as_run: Site, wide: Site, ran_anew: bool) -> Site | None:
    """A wider site, with its precision, if it is still the function that the user runs."""
    if [a.shape for a in as_run.y] != [a.shape for a in wide.y]:
        return None
    gaps = [as_run.on.compute(difference, *pair) for pair in zip(as_run.y, wide.y, strict=True)]
    if count_of(as_run.on, "isfinite", gaps) < as_run.finite_outputs:
        return None
    if not ran_anew:
        return wide
    if wide.compiled.function.jaxpr is None:
        wide = replace(wide, eps=_precision_of(wide, size(wide.on, gaps).peak > 0))
    return wide if wide.eps <= as_run.eps / GAIN and _agree(as_run, wide, gaps) else None


def _precision_of(wide: Site, has_more_digits: bool) -> float:
    """Of code without a trace. A run in float64 counts only if nothing inside is narrower."""
    if wide.compiled.eps > DOUBLE:
        return precision.measured(wide)
    if not precision.is_rough(wide, DOUBLE):
        return DOUBLE
    is_flat = not precision.roughness(wide, precision.FINE, np.random.default_rng(0)).change
    return DOUBLE if is_flat and has_more_digits else math.inf


def _agree(as_run: Site, wide: Site, gaps: Arrays) -> bool:
    """Whether the two share half their digits, and differ by no more than the user's noise.

    They do not where a function picks its constants by dtype, as `RMSNorm` does its `eps`. At
    zeros, such a constant shows only once they move.
    """
    on, share = as_run.on, as_run.eps**0.5
    pairs = zip(gaps, wide.y, strict=True)
    if any(size(on, [gap]).peak > share * size(on, [y]).peak for gap, y in pairs):
        return False
    if as_run.has_zeros:
        x = as_run.moved(as_run.nudge(np.random.default_rng(0)), precision.SMALL_STEP)
        y = wide.output(x)
        if distance(on, as_run.output(x), y).peak > share * max(size(on, y).peak, 1):
            return False
    return _is_noise(as_run, size(on, gaps).length)


def _is_noise(site: Site, gap: float) -> bool:
    """Whether rounding explains such a distance from the outputs."""
    rng, step = np.random.default_rng(0), min(precision.COARSE, 1024 * site.eps)
    rows = (precision.roughness(site, step, rng) for _ in range(3))
    return gap <= 2 * site.eps * site.height.length or any(
        gap <= 2 * (found.noise + 2 * site.eps * found.slope) for found in rows
    )
