"""Both questions for whole arrays: is the formula right, and is the rule right as it is run?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.sizes import count_of, size
from jaxnet.check.attempts import Refusal
from jaxnet.check.bulk import answers
from jaxnet.check.bulk.differences import Differences
from jaxnet.check.bulk.entries import KINK, Comparison
from jaxnet.check.bulk.gradients import Gradients
from jaxnet.check.reports.rows import Answer, passed, refused
from jaxnet.check.verdicts import cotangents, rooms
from jaxnet.check.verdicts.cotangents import Cotangent, Variant
from jaxnet.check.verdicts.table import decide

CLEAR = 2
"""A miss of this many bounds is no accident of rounding."""


@dataclass(frozen=True, eq=False)
class Questions:
    """The questions that each leaf is asked in turn, until one finds it wrong.

    Attributes:
        main: The gradients under the cotangent for which the rule must be shown right.
        others: The other cotangents.
        batch_size: For hints.
        _seconded: The leaves that autodiff does not accuse, and whether each is on kinks.
    """

    main: Gradients
    others: list[Cotangent]
    batch_size: int | None
    _seconded: dict[Leaf, bool] = field(default_factory=dict, init=False)

    def answers(self, leaves: list[Leaf]) -> dict[Leaf, list[Answer]]:
        """Each leaf's answers, up to the first that is final."""
        found: dict[Leaf, list[Answer]] = {leaf: [] for leaf in leaves}
        for cotangent, question in self._questions():
            for leaf in leaves:
                try:
                    found[leaf] += filter(None, [question(leaf)])
                except Refusal as refusal:
                    found[leaf].append(refused(cotangent.name, refusal))
            if not (leaves := [a for a in leaves if not any(b.is_final for b in found[a])]):
                break
        return found

    def _questions(self) -> Iterator[tuple[Cotangent, Callable[[Leaf], Answer | None]]]:
        """Each holds the arrays that it needs, so that they are freed when it is done."""
        main, others = self.main, list(map(self.main.weighted, self.others))
        yield main.cotangent, self._is_finite
        if main.has_autodiff:
            yield main.cotangent, self._formula_by_autodiff
        yield main.cotangent, partial(self._formula_by_differences, others)
        if main.formula is not main.as_run:
            yield main.cotangent, partial(self._as_run, main)
        while others:
            yield others[0].cotangent, partial(self._as_run, others.pop(0))
        sizes = [size(main.on, [gradient]) for gradient in main.best]
        for variant in cotangents.variants(main.as_run, main.cotangent.values, sizes, main.rng):
            hands = cache(partial(main.under, variant, main.as_run.compiled.rule))
            yield main.cotangent, partial(self._under_variant, variant, hands)

    def _is_finite(self, leaf: Leaf) -> Answer | None:
        main = self.main
        if count_of(main.on, "isfinite", [main.hand[leaf.number]]) == leaf.size:
            return None
        return answers.of_not_finite(main, leaf)

    def _formula_by_autodiff(self, leaf: Leaf) -> Answer | None:
        """Entry by entry. If a ladder takes the rule's side, autodiff is not heard again."""
        main, i = self.main, leaf.number
        is_wide = main.formula is not main.as_run
        is_hasty = is_wide and not main.rtol
        found = Comparison(main, leaf, main.claimed[i], main.autodiff[i], is_wide, None, is_hasty)
        answer = answers.of_comparison(found, "formula", self.batch_size)
        # In a wider dtype, no room would excuse a miss that a ladder shows this clearly.
        is_clear = abs(answer.row.hand - answer.row.numeric) > CLEAR * answer.row.bound
        if is_hasty and decide(found.fit.witnesses) != "ok" and not is_clear:
            found = replace(found, is_hasty=False)
            answer = answers.of_comparison(found, "formula", self.batch_size)
        if (verdict := decide(found.fit.witnesses)) != "wrong":
            self._seconded[leaf] = verdict == "ok" and KINK in found.fit.excuses
        return answer

    def _formula_by_differences(self, others: list[Gradients], leaf: Leaf) -> Answer:
        """By the function's own values. What autodiff has seconded needs only a quick look."""
        main, i, eps = self.main, leaf.number, self.main.as_run.eps
        if main.as_run.is_whole and not size(main.on, [main.hand[i]]).peak:
            return answers.of_stairs(main, leaf)
        as_run = max(rooms.slack(eps) / 2, rooms.without_baseline(eps))
        room = max(as_run if main.formula is main.as_run else rooms.of_formula(eps), main.rtol)
        is_seconded = leaf in self._seconded
        on_kinks = self._seconded.get(leaf, False)

        def differences(mixed: list[Gradients], others: list[Gradients]) -> Differences:
            tried = mixed + others
            claims = [(g.autodiff if is_seconded else g.claimed)[i] for g in tried]
            if on_kinks:  # there the rule's own subgradients are on trial
                pairs, (*_, low, high) = zip(tried, claims, strict=True), main.around[i]
                claims = [
                    main.on.compute(_where_apart, low, high, g.claimed[i], a) for g, a in pairs
                ]
            return Differences(main.trial(leaf, tried, claims, len(mixed)), room)

        if is_seconded and differences([main], []).confirms(on_kinks):
            return passed()
        tried = [main, *main.flipped], [] if is_seconded else others
        found = differences(*tried).judge()
        if "zero gradient" in found.excuses and not main.is_negligible(leaf, found.crossing):
            found = found.unheard()
        autodiff = found.witnesses.rule if is_seconded else None
        if is_seconded and decide(replace(found.witnesses, autodiff=autodiff)) == "ok":
            return passed()
        gradients = [*tried[0], *tried[1]][found.crossing.columns.start]
        return answers.of_differences(gradients, leaf, found, room, is_seconded, self.batch_size)

    def _as_run(self, gradients: Gradients, leaf: Leaf) -> Answer | None:
        """The rule in the user's dtypes, beside the best gradient that has passed."""
        if leaf not in self._seconded and gradients.formula is gradients.as_run:
            return None  # it has been put to differences under this cotangent
        hand, trusted = gradients.hand[leaf.number], self._trusted(gradients, leaf)
        found = Comparison(gradients, leaf, hand, trusted)
        return answers.of_comparison(found, "as_run", self.batch_size)

    def _under_variant(
        self, variant: Variant, hands: Callable[[], Arrays], leaf: Leaf
    ) -> Answer | None:
        """The same when the cotangent comes in another way."""
        main, hand = self.main, hands()[leaf.number]
        if main.on.numbers(_are_equal, hand, main.hand[leaf.number])[0]:
            return None
        found = Comparison(main, leaf, hand, self._trusted(main, leaf), variant=variant)
        return answers.of_comparison(found, "as_run", self.batch_size)

    def _trusted(self, gradients: Gradients, leaf: Leaf) -> Array:
        return (gradients.autodiff if leaf in self._seconded else gradients.claimed)[leaf.number]


def _where_apart(on: Adapter, low: Array, high: Array, first: Array, second: Array) -> Array:
    return on.xp.where(low < high, on.working(first), on.working(second))


def _are_equal(on: Adapter, first: Array, second: Array) -> tuple[Array]:
    return (on.xp.all(first == on.working(second)),)
