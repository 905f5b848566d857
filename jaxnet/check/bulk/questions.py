"""Both questions for whole arrays: is the formula right, and is the rule right as it is run?"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.sizes import count_of, entry_of, place_of_largest, size
from jaxnet.check.attempts import Refusal
from jaxnet.check.bulk import hints
from jaxnet.check.bulk.crossing import Trial
from jaxnet.check.bulk.differences import Differences, Judgement
from jaxnet.check.bulk.entries import Comparison
from jaxnet.check.bulk.gradients import Gradients
from jaxnet.check.reports import words
from jaxnet.check.reports.report import Row
from jaxnet.check.reports.rows import Answer, refused
from jaxnet.check.slopes import ladder
from jaxnet.check.verdicts import cotangents, rooms
from jaxnet.check.verdicts.cotangents import Cotangent, Variant
from jaxnet.check.verdicts.finding import COARSEST, HOPELESS, NO_FINITE_SLOPE
from jaxnet.check.verdicts.table import Interval, Witnesses, decide
from jaxnet.core.trees import float_info

Question = Callable[[Leaf], Answer | None]


@dataclass(frozen=True, eq=False)
class Questions:
    """The questions that each leaf is asked in turn, until one finds it wrong.

    Attributes:
        main: The gradients under the cotangent for which the rule must be shown right.
        others: The other cotangents.
        batch_size: For hints.
    """

    main: Gradients
    others: list[Cotangent]
    batch_size: int | None
    _refuted: set[Leaf] = field(default_factory=set, init=False)
    _kinked: set[Leaf] = field(default_factory=set, init=False)

    def answers(self, leaves: list[Leaf]) -> dict[Leaf, list[Answer]]:
        """Each leaf's answers, up to the first that is final."""
        answers: dict[Leaf, list[Answer]] = {leaf: [] for leaf in leaves}
        for name, question in self._questions():
            try:
                for leaf in leaves:
                    answers[leaf] += filter(None, [question(leaf)])
            except Refusal as refusal:
                for leaf in leaves:
                    answers[leaf].append(refused(name, refusal))
            if not (leaves := [a for a in leaves if not any(b.is_final for b in answers[a])]):
                break
        return answers

    def _questions(self) -> Iterator[tuple[str, Question]]:
        """Each holds its own arrays, which are freed when the next one comes."""
        main, name = self.main, self.main.cotangent.name
        yield name, self._finite
        if main.has_autodiff:
            yield name, self._beside_autodiff
        others = [main.weighted(cotangent) for cotangent in self.others]
        yield name, partial(self._by_differences, others)
        yield name, partial(self._as_run, main)
        while others:
            yield others[0].cotangent.name, partial(self._as_run, others.pop(0))
        for variant in cotangents.variants(main.as_run, main.cotangent.values, main.best, main.rng):
            yield name, partial(self._under_variant, variant, [])

    def _finite(self, leaf: Leaf) -> Answer | None:
        """A gradient that is not finite is wrong wherever the function has a slope."""
        main, on, i = self.main, self.main.on, leaf.number
        if count_of(on, "isfinite", [main.hand[i]]) == leaf.size:
            return None
        place = on.numbers(
            _first_not_finite, main.hand[i], main.autodiff[i] if main.has_autodiff else None
        )[0]
        best = self._ladder(main, leaf, on.compute(_zeros, main.hand[i]), place)
        slope = entry_of(on, main.autodiff[i], place) if main.has_autodiff else math.nan
        if math.isnan(slope) and best.bound < COARSEST * max(abs(best.slope), best.kink, 1):
            slope = float(best.slope)
        has_slope = abs(slope) <= float(float_info(leaf.dtype).max)
        hand = entry_of(on, main.hand[i], place)
        verdict = decide(
            Witnesses(Interval(hand, 0), None, Interval(slope, 0) if has_slope else None)
        )
        wider = math.isfinite(entry_of(on, main.claimed[i], place)) and self._wider(leaf)
        hint = words.not_finite(hand, leaf.dtype, wider) if has_slope else NO_FINITE_SLOPE
        row = self._row(
            main, leaf, place, Interval(float(best.slope), float(best.bound + best.kink))
        )
        return Answer(replace(row, verdict=verdict, formula=verdict, hint=hint, error=math.inf))

    def _beside_autodiff(self, leaf: Leaf) -> Answer | None:
        """The formula, entry by entry. Autodiff only accuses, and a ladder hears the worst case."""
        main, i = self.main, leaf.number
        found = Comparison(
            main, leaf, main.claimed[i], main.autodiff[i], main.formula is not main.as_run
        )
        if any(room.name == "kink nearby" for room in found.fit.rooms):
            self._kinked.add(leaf)
        answer = self._answer(found, "formula")
        if answer.row.verdict == "ok" and decide(found.fit.witnesses) != "ok":
            self._refuted.add(leaf)
            return None
        return answer

    def _by_differences(self, others: list[Gradients], leaf: Leaf) -> Answer:
        """The formula by the function's own values: a quick look if autodiff has seconded it."""
        main, on, i = self.main, self.main.on, leaf.number
        is_seconded = main.has_autodiff and leaf not in self._refuted
        eps = main.as_run.eps
        room = eps if main.formula is not main.as_run else rooms.slack(eps) / 2
        room = max(room, rooms.without_baseline(eps), main.rtol)
        by_autodiff = is_seconded and leaf not in self._kinked

        def differences(tried: list[Gradients], mixed: int) -> Differences:
            claims = [(g.autodiff if by_autodiff else g.claimed)[i] for g in tried]
            usual = size(on, main.cotangent.values).length
            levels = [
                size(on, g.cotangent.values).length / usual * g.cotangent.coherent
                for g in tried[mixed:]
            ]
            return Differences(
                self._trial(tried, leaf, claims, mixed), room, [1.0] * mixed + levels
            )

        if main.as_run.is_whole and not size(on, [main.hand[i]]).peak:
            return Answer(
                replace(
                    self._row(main, leaf, 0), error=0, scale=0, resolution=0, excuses=("stairs",)
                )
            )
        if is_seconded and differences([main], 1).confirm(on_kinks=leaf in self._kinked):
            return Answer(Row("ok", "", error=0))
        tried = [main, *main.flipped, *(() if is_seconded else others)]
        found = differences(tried, 1 + len(main.flipped)).judge()
        witnesses = replace(found.witnesses, autodiff=found.witnesses.rule if is_seconded else None)
        if is_seconded and decide(witnesses) == "ok":
            return Answer(Row("ok", "", error=0))
        return self._of_judgement(tried[found.column], leaf, found, room, is_seconded)

    def _as_run(self, gradients: Gradients, leaf: Leaf) -> Answer | None:
        """The rule in the user's dtypes, beside the best gradient that has passed."""
        trusted, hand = self._trusted(gradients, leaf), gradients.hand[leaf.number]
        is_asked = gradients is self.main and gradients.formula is gradients.as_run
        if trusted is hand or is_asked:
            return None
        return self._answer(Comparison(gradients, leaf, hand, trusted), "as_run")

    def _under_variant(self, variant: Variant, hands: Arrays, leaf: Leaf) -> Answer | None:
        """The same when the cotangent comes in another way. `hands` keeps the rule's result."""
        main = self.main
        if not hands:
            hands += main.under(variant, variant.rule or main.as_run.compiled.rule)
        if main.on.numbers(_are_equal, hands[leaf.number], main.hand[leaf.number])[0]:
            return None
        trusted = self._trusted(main, leaf)
        return self._answer(
            Comparison(main, leaf, hands[leaf.number], trusted, variant=variant), "as_run"
        )

    def _trusted(self, gradients: Gradients, leaf: Leaf) -> Array:
        return (gradients.claimed if leaf in self._refuted else gradients.best)[leaf.number]

    def _answer(self, found: Comparison, question: str) -> Answer:
        """The row for a comparison. A fault stands unless a ladder at its worst entry lifts it."""
        gradients, on, leaf, fit = found.gradients, found.gradients.on, found.leaf, found.fit
        verdict, excuses = (
            decide(fit.witnesses),
            tuple(dict.fromkeys(room.name for room in fit.rooms)),
        )
        if verdict == "ok" and question != "formula":
            return Answer(Row("ok", "", error=fit.error, excuses=excuses))
        cosine, ratio = hints.angle(on, found.hand, found.trusted)
        known = {"error": fit.error, "scale": fit.scale, "cosine": cosine, "norm_ratio": ratio}
        if verdict == "ok":
            row = self._row(gradients, leaf, place_of_largest(on, found.trusted))
            return Answer(replace(row, **known, excuses=excuses, resolution=fit.error * fit.scale))

        place, room = found.worst()
        best = self._ladder(gradients, leaf, found.trusted, place)
        hand, true = (entry_of(on, array, place) for array in (found.hand, found.trusted))
        slope = Interval(float(best.slope), float(best.bound + best.kink))
        if verdict == "wrong" and not found.variant and slope.meets(Interval(hand, room)):
            # On a kink, autodiff picks one subgradient by convention, and any other is as good.
            verdict = decide(
                Witnesses(Interval(hand, room), None if best.kink else Interval(true, 0), slope)
            )
        if verdict == "ok":
            return Answer(
                Row("ok", "", error=0, excuses=("kink" if best.kink else "autodiff refuted",))
            )
        row = self._row(gradients, leaf, place, Interval(slope.centre, slope.radius + room))
        row = replace(row, **known, verdict=verdict, hand=hand, **{question: verdict})
        if found.variant:
            row = replace(row, cotangent=f"{row.cotangent}, {found.variant.name}")
        if verdict != "wrong":
            return Answer(replace(row, hint=HOPELESS))

        def hint() -> str:
            found_words = hints.of_comparison(found, place, self.batch_size)
            is_narrow = question == "as_run" and gradients is self.main and not found.variant
            return (
                words.only_as_run(self._wider(leaf), leaf.dtype, found_words)
                if is_narrow
                else found_words
            )

        return Answer(row, hint)

    def _of_judgement(
        self, gradients: Gradients, leaf: Leaf, found: Judgement, room: float, is_seconded: bool
    ) -> Answer:
        on, claimed, verdict = gradients.on, gradients.claimed[leaf.number], decide(found.witnesses)
        place = place_of_largest(on, claimed) if found.place is None else found.place
        columns = (
            slice(1 + len(self.main.flipped))
            if not found.column
            else slice(found.column, found.column + 1)
        )
        crossing = found.crossing.under(columns)
        slopes, claims = crossing.slopes.ravel(), crossing.claims.ravel()
        ratio = float(np.divide(np.linalg.norm(claims), np.linalg.norm(slopes)))
        cosine = float(claims @ slopes / (np.linalg.norm(claims) or 1) / np.linalg.norm(slopes))
        scale = size(on, [claimed]).peak
        excuses = (
            *found.excuses,
            *["autodiff refuted"] * (leaf in self._refuted and not found.excuses),
        )
        row = replace(
            self._row(gradients, leaf, place, found.numeric), coverage="length", scale=scale
        )
        row = replace(
            row,
            verdict=verdict,
            formula=verdict,
            hint=found.reason,
            cosine=cosine,
            norm_ratio=ratio,
        )
        if verdict == "ok":
            error = (
                0
                if "zero gradient" in excuses
                else float(np.nan_to_num(crossing.excess() / np.float64(crossing.size)))
            )
            return Answer(
                replace(
                    row, error=error, resolution=found.resolution * (scale or 1), excuses=excuses
                )
            )
        row = replace(
            row,
            error=float(np.divide(crossing.miss, crossing.size))
            if verdict == "wrong"
            else math.nan,
        )
        if verdict != "wrong" or found.reason or is_seconded:
            return Answer(replace(row, hint=found.reason or words.BLIND_AUTODIFF))
        return Answer(
            row, partial(hints.of_crossing, gradients, leaf, crossing, place, room, self.batch_size)
        )

    def _row(
        self, gradients: Gradients, leaf: Leaf, place: int, numeric: Interval | None = None
    ) -> Row:
        """An ok row that shows one entry."""
        on, i = gradients.on, leaf.number
        return Row(
            "ok",
            "",
            index=leaf.index(leaf.span.start + place),
            hand=entry_of(on, gradients.hand[i], place),
            autodiff=entry_of(on, gradients.autodiff[i], place)
            if gradients.has_autodiff
            else math.nan,
            numeric=numeric.centre if numeric else math.nan,
            bound=numeric.radius if numeric else math.nan,
            coverage="entries",
            formula="ok",
            cotangent=gradients.cotangent.name,
        )

    def _ladder(
        self, gradients: Gradients, leaf: Leaf, claim: Array, place: int
    ) -> ladder.Estimate:
        trial = self._trial([gradients], leaf, [claim], 1)
        return ladder.estimate(trial.at_entry(place, 0, full=False))

    def _trial(self, tried: list[Gradients], leaf: Leaf, claims: Arrays, mixed: int) -> Trial:
        main = self.main
        claims = [main.on.compute(_usable, claim, main.wide.x[leaf.number]) for claim in claims]
        return Trial(
            main.wide, leaf, [g.cotangent.values for g in tried], claims, mixed, main.rng, main.tick
        )

    def _wider(self, leaf: Leaf) -> object:
        return self.main.formula.compiled.inputs.leaves[leaf.number].dtype


def _usable(on: Adapter, claim: Array, x: Array) -> Array:
    return on.finite(on.cast(claim, on.dtype(on.working(x))))


def _zeros(on: Adapter, like: Array) -> Array:
    return on.xp.zeros_like(like)


def _are_equal(on: Adapter, first: Array, second: Array) -> tuple[Array]:
    return (on.xp.all(first == on.working(second)),)


def _first_not_finite(on: Adapter, hand: Array, trusted: Array | None) -> tuple[Array]:
    """One at which the trusted gradient is finite, if there is any."""
    xp = on.xp
    marks = on.cast(~xp.isfinite(hand), np.int8)
    marks = marks if trusted is None else marks * (1 + on.cast(xp.isfinite(trusted), np.int8))
    return (xp.argmax(xp.reshape(marks, (-1,))),)
