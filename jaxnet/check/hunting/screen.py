"""A cheap look at one point, which clears most and leaves the others to the full check."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxnet.check.access.compiled import Compiled, settings, widened
from jaxnet.check.access.layout import Layout, Vector, length
from jaxnet.check.access.point import Point
from jaxnet.check.access.site import site_in
from jaxnet.check.access.widest import widest
from jaxnet.check.attempts import Refusal
from jaxnet.check.programs.running import fresh_jaxpr, runner
from jaxnet.check.slopes.probes import probes
from jaxnet.check.verdicts import cotangents
from jaxnet.check.verdicts.rooms import slack
from jaxnet.core.trees import Tree, float_info

DIFFERENCE_ROUNDINGS = 16
"""How many roundings of the output a difference may be off by."""

UNOPTIMISED = 2**18
"""A screen runs only a few times, so it is not optimised up to so many entries an operation."""


class Screen:
    """The function, its rule and the function in float64, as one program for one set of shapes."""

    def __init__(self, compiled: Compiled, eps: float) -> None:
        """`eps` is the precision that the function has as it is run."""
        self.compiled, self._share = compiled, slack(max(eps, compiled.eps))
        self._run, self._eps, self._outputs = _fused(compiled) or _separate(compiled)

    def look(
        self, floats: Tree, fixed: Tree, rng: np.random.Generator
    ) -> Literal["outside", "clear", "suspect"]:
        """Compare the rule with a quotient along two directions through each leaf."""
        inputs, outputs = self.compiled.inputs, self._outputs
        x = inputs.pack(jax.tree.leaves(floats))
        signs = rng.choice([-1, 1], outputs.size) if outputs.size > 1 else 1
        cotangent = outputs.rounded(signs * rng.integers(4, 12, outputs.size) / 8).astype(float)
        y, hand, centre = self._run(x, x.astype(float), fixed, cotangent)
        if not all(_has_room(y[leaf.span], leaf.dtype) for leaf in outputs.leaves):
            return "outside"
        if not np.isfinite(hand[np.isfinite(x)]).all():
            return "suspect"

        point, step = Point(self.compiled, fixed, x, y, cotangent, self._eps), self._eps**0.4
        share = max(self._share, self._eps**0.3 / 4)
        for leaf in inputs.leaves:
            entries = leaf.entries[point.sizes[leaf.span] > 0]
            for direction in list(probes(point, entries, hand, rng))[:2] if len(entries) else ():
                offset = np.zeros(len(x))
                offset[direction.entries] = step * direction.values
                sides = [
                    self._run(x, x + k * offset, fixed, cotangent)[2] - centre for k in (1, -1)
                ]
                slopes = np.array(sides) @ cotangent / [step, -step]
                noise = DIFFERENCE_ROUNDINGS * self._eps * length(centre[np.any(sides, 0)]) / step
                room = noise + share * length(hand[direction.entries] * direction.values)
                if (
                    np.isfinite(slopes).any()
                    and abs(np.nanmean(slopes) - direction.dot(hand)) > room
                ):
                    return "suspect"
        return "clear"


_Evaluator = tuple[Callable[..., tuple[Vector, Vector, Vector]], float, Layout]


def _fused(compiled: Compiled) -> _Evaluator | None:
    """One compiled program, if all three can be traced."""
    function: Any = compiled.function.jaxpr
    rule = compiled.rule and compiled.rule.jaxpr
    if not (function and rule):
        return None
    with suppress(Refusal):  # it may not run in float64
        wide: Any = compiled.widened(None, np.float64)
        programs = [jaxpr_as_fun(jaxpr) for jaxpr in (function, rule, wide.function.jaxpr)]
        inputs, outputs = compiled.inputs, Layout(function.out_avals)
        precise = Layout(wide.function.jaxpr.out_avals)

        def all_three(x: Any, fixed: Any, dy: Any, *in_float64: Any) -> Any:
            return programs[0](*x, *fixed), programs[1](*x, *fixed, *dy), programs[2](*in_float64)

        count, kinds = len(inputs.leaves), function.in_avals
        with settings(wide=True):
            example = (
                kinds[:count],
                kinds[count:],
                function.out_avals,
                *wide.function.jaxpr.in_avals,
            )
            jitted = runner(fresh_jaxpr(all_three, *example)[0], UNOPTIMISED)

        def run(x: Vector, wide_x: Vector, fixed: Tree, cotangent: Vector) -> Any:
            with settings(wide=True):
                narrow = inputs.unpack(x), fixed, outputs.unpack(cotangent, dual=True)
                results = jitted(*narrow, wide.inputs.unpack(wide_x), widened(fixed))
            ends = len(outputs.leaves)
            y, hand, wide_y = results[:ends], results[ends:-ends], results[-ends:]
            return outputs.pack(y), inputs.pack(hand, dual=True), precise.pack(wide_y)

        return run, wide.eps, outputs
    return None


def _separate(compiled: Compiled) -> _Evaluator:
    """The same by separate calls, in whatever dtype the function allows."""
    as_run = site_in(compiled, compiled.args, compiled.fixed)
    wide = widest(as_run, compiled.args, with_rule=False).compiled
    like = compiled.outputs.vector(as_run.y)

    def run(x: Vector, wide_x: Vector, fixed: Tree, cotangent: Vector) -> Any:
        here = Point(compiled, fixed, x, like, cotangent, compiled.eps)
        wide_fixed = widened(fixed, wide.inputs.dtype) if wide is not compiled else fixed
        there = Point(wide, wide_fixed, x, like, cotangent, wide.eps)
        moved = there.output(wide.inputs.rounded(wide_x)).astype(float)
        if not np.array_equal(x, wide_x):
            return None, None, moved
        y = here.output(x)
        return y, here.gradient(compiled.rule, x) if np.isfinite(y).all() else None, moved

    return run, wide.eps, compiled.outputs


def _has_room(values: Vector, dtype: Any) -> bool:
    """Whether values are finite, and far enough from overflow for a gradient to be too."""
    return bool((np.abs(values) <= float(float_info(dtype).max) / cotangents.HEADROOM**2).all())
