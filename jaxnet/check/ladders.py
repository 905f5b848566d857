"""Both questions for a small site, on the host, with a ladder of steps for each entry in doubt."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from jaxnet.check.access.adapters import NUMPY, Arrays
from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.access.point import point_of
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import size
from jaxnet.check.attempts import Refusal
from jaxnet.check.reports.rows import Answer, of_formula, of_run, refused
from jaxnet.check.verdicts import cotangents
from jaxnet.check.verdicts.as_run import AsRun
from jaxnet.check.verdicts.cotangents import Cotangent, Plan, Variant
from jaxnet.check.verdicts.formula import Formula
from jaxnet.check.verdicts.gradients import Gradients


class Ladders:
    """The questions that each leaf is asked under each cotangent, until one finds it wrong."""

    def __init__(
        self, as_run: Site, wide: Site, plan: Plan, rng: np.random.Generator, batch_size: int | None
    ) -> None:
        self.site, self.plan, self.batch_size = as_run, plan, batch_size
        point = point_of(as_run)
        start = Gradients(point, point if wide is as_run else point_of(wide), (as_run, wide), rng)
        self.gradients = start.weighted(self._vector(plan.main.values))

    def answers(
        self, leaves: list[Leaf], rtol: float, report: Callable[..., None]
    ) -> dict[Leaf, list[Answer]]:
        """Each leaf's answers, up to the first that is final."""
        answers: dict[Leaf, list[Answer]] = {leaf: [] for leaf in leaves}
        for done, cotangent in enumerate(self.plan.tried):
            start = replace(self.gradients, rtol=rtol, tick=partial(report, done, cotangent.name))
            try:
                for leaf, answer in self._ask(start, leaves, cotangent) if leaves else ():
                    answers[leaf].append(answer)
            except Refusal as refusal:
                for leaf in leaves:
                    answers[leaf].append(refused(cotangent.name, refusal))
            leaves = [leaf for leaf in leaves if not any(a.is_final for a in answers[leaf])]
        return answers

    def _ask(
        self, start: Gradients, leaves: list[Leaf], cotangent: Cotangent
    ) -> Iterator[tuple[Leaf, Answer]]:
        """Both questions under one cotangent. Only the main one need show a formula to be right."""
        thorough, name = cotangent is self.plan.main, cotangent.name
        formula = Formula(start.weighted(self._vector(cotangent.values)))
        sound = []
        for leaf in leaves:
            is_asked = thorough or not formula.is_plainly_right
            finding = formula.judge(leaf, thorough) if is_asked else None
            if finding and (thorough or finding.verdict != "inconclusive"):
                yield leaf, of_formula(name, formula, leaf, finding, thorough, self.batch_size)
            sound += [leaf] * (not finding or finding.verdict == "ok")

        for variant in [None, *(self._variants(formula.gradients) if thorough and sound else ())]:
            run = AsRun(formula, variant)
            for leaf in list(sound):
                yield leaf, (answer := of_run(name, run, leaf, thorough, self.batch_size))
                if answer.row.verdict == "wrong":
                    sound.remove(leaf)

    def _variants(self, gradients: Gradients) -> Iterator[Variant]:
        site = self.site
        sizes = [size(NUMPY, [gradients.scale[leaf.span]]) for leaf in site.compiled.inputs.leaves]
        for variant in cotangents.variants(site, self.plan.main.values, sizes, gradients.rng):
            yield variant._replace(terms=[(w, self._vector(part)) for w, part in variant.terms])

    def _vector(self, cotangent: Arrays) -> Vector:
        return self.site.compiled.outputs.vector(cotangent, dual=True)
