"""The uses. Each is a small program, and says what it saw and what it should have seen."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from jaxnet.check.access import strides
from jaxnet.check.access.adapters import Array, adapter_of, are_equal, size_of
from jaxnet.check.access.sessions import Habit, Session
from jaxnet.check.attempts import Refusal, scope, skip, undoing, users_code
from jaxnet.check.undo import ignore_warnings
from jaxnet.check.uses.trial import Changed, Seen, Trial, copies, scaled

Program = Callable[[Trial], Iterator[Seen | Changed]]


class Use(NamedTuple):
    """One way in which programs use a rule.

    Attributes:
        program: It is named as `skip=` takes it.
        needs: The habits without which it can show nothing.
        advice: What to look for, or what a caller must not do.
        may_raise: Whether a sound rule may refuse it, since programs can do without it.
        is_always: Whether it is tried on a rule that is wrong already, or inexact on purpose.
    """

    program: Program
    needs: Habit
    advice: str
    may_raise: bool = False
    is_always: bool = False

    @property
    def name(self) -> str:
        return self.program.__name__


def repeats(trial: Trial) -> Iterator[Seen]:
    for _ in range(trial.caller.repeats):
        yield Seen("now and then, when the same call is repeated", trial.gradient(trial.dy))


def first_call(trial: Trial) -> Iterator[Seen]:
    yield Seen("in the very first call", trial.first)


def two_forwards(trial: Trial) -> Iterator[Seen | Changed]:
    with trial.session() as session:
        earlier = session.forward()
        values, _later = copies(earlier.outputs), session.elsewhere(trial.other_point)
        is_kept = all(map(are_equal, earlier.outputs, values))
        earlier.backward(trial.dy)
        gradients = session.gradients()
    if not is_kept:
        yield Changed("output", "the next forward pass writes over the function's output")
    yield Seen("when another forward pass comes before its backward pass", gradients)


def used_twice(trial: Trial) -> Iterator[Seen]:
    if trial.writes.inputs:
        raise Refusal("it writes over an input, so a second call would get other numbers")
    with trial.session() as session:
        both = session.twice()
        values = copies(both.outputs[len(trial.dy) :])
        both.backward(scaled(trial.dy, -1) + scaled(trial.dy, 2))
        gradients = session.gradients()
    _require_same_function(trial, values)
    yield Seen("when one graph calls it twice", gradients)


def second_backward(trial: Trial) -> Iterator[Seen]:
    with trial.session() as session:
        once = session.forward()
        once.backward(trial.dy, retain_graph=True)
        session.gradients()
        once.backward(trial.dy)
        gradients = session.gradients()
    yield Seen("in a second backward pass through the same graph", gradients)


def two_steps(trial: Trial) -> Iterator[Seen]:
    with trial.session() as session:
        session.forward().backward(scaled(trial.dy, -1))
        session.rewind()
        values, gradients = _step(session, scaled(trial.dy, 2))
    _require_same_function(trial, values)
    yield Seen("when two steps add their gradients up in .grad", gradients)


def updated_inputs(trial: Trial) -> Iterator[Seen]:
    with trial.session() as session:
        session.rewind(trial.other_point)
        session.forward().backward(trial.dy)
        session.gradients()
        session.rewind()
        values, gradients = _step(session, trial.dy)
    _require_same_function(trial, values)
    yield Seen("after its inputs were updated in place, as an optimiser does", gradients)


def inputs_as_given(trial: Trial) -> Iterator[Seen | Changed]:
    with trial.session() as session:
        if (twins := session.share_memory()) is None:
            return
        values, gradients = _step(session, trial.dy)
    how = "on your own inputs, which are slices, are expanded or share memory"
    if not trial.has_values(values):
        yield Changed("output", f"the function gives other values {how}, than on copies of them")
    yield Seen(how, gradients, [sum(trial.plain[n] for n in same) for same in twins])


def dy_layouts(trial: Trial) -> Iterator[Seen]:
    def under(cotangents: list[Array], layout: Callable[[Array], Array]) -> list[Array]:
        with trial.session() as session:
            once = session.forward()
            once.send([layout(dy) if size_of(dy) > 1 else dy for dy in once.own(cotangents)])
            return list(session.gradients())

    rank = max((dy.ndim for dy in trial.dy if size_of(dy) > 1), default=0)
    for how, layout, least_rank in strides.OF_COTANGENTS:
        if rank >= least_rank:
            yield Seen(f"when dy is {how}", under(trial.dy, layout))
    if rank and trial.site.is_finite and not trial.writes.cotangents:  # nothing can write to these
        signs = [adapter_of(dy).xp.sign(dy) for dy in trial.dy]  # their sums are exact
        ways = strides.EXPANSIONS[: 3 if rank > 1 else 1]
        gradients = [sum(parts) for parts in zip(*(under(signs, way) for way in ways), strict=True)]
        total = [sum(way(dy) if size_of(dy) > 1 else dy for way in ways) for dy in signs]
        yield Seen(
            "when dy is not contiguous, but expanded, as sum sends it",
            gradients,
            trial.gradient(total),
        )


def dy_unchanged(trial: Trial) -> Iterator[Changed]:
    if trial.writes.cotangents:
        yield Changed("dy", "the backward pass writes over dy, which must not be changed")


def inputs_unchanged(trial: Trial) -> Iterator[Changed]:
    for name, when in trial.writes.inputs:
        yield Changed(name, f"the {when} pass writes over its input {name}, unseen by autograd")


def outputs_unchanged(trial: Trial) -> Iterator[Changed]:
    if trial.writes.outputs:
        yield Changed("output", "the backward pass writes over the function's output")


def output_changed(trial: Trial) -> Iterator[Seen]:
    if trial.unseen:
        raise Refusal(_REVERSIBLE)
    with suppress(Refusal):  # autograd's own guard has raised, as it should
        with trial.session() as session:
            once = session.forward()
            for y in once.outputs:
                y.detach().mul_(0.5).add_(0.25)
            once.backward(trial.dy)
            gradients = session.gradients()
        yield Seen("when its output is changed in place, as by y += x", gradients)


def frozen_inputs(trial: Trial) -> Iterator[Seen]:
    for frozen in _halves(len(trial.plain)):
        with trial.session() as session:
            try:
                once = users_code()(session.forward)(frozen=frozen)
            except Refusal as refusal:  # by the function, which says nothing of its rule
                skip(f"freezing {trial.names(frozen)}", refusal)
                continue
            once.backward(trial.dy)
            gradients = session.gradients()
        how = f"when no gradient is wanted for {trial.names(frozen)}"
        yield Seen(how, gradients, ignored=frozen | trial.unseen)


def unused_outputs(trial: Trial) -> Iterator[Seen]:
    def without(unused: set[int]) -> list[Array]:
        with trial.session() as session:
            session.forward(unused=unused).backward(trial.dy)
            return list(session.gradients())

    everything = set(range(len(trial.dy)))
    for unused in list(_halves(len(everything)))[::2]:
        parts = zip(without(unused), without(everything - unused), strict=True)
        yield Seen("when some outputs are unused, and get no dy", [a + b for a, b in parts])


def no_cotangent(trial: Trial) -> Iterator[Seen]:
    with trial.session() as session:
        session.forward().backward(trial.dy, blocked=True)
        gradients = session.gradients()
    yield Seen("when the next rule sends it None", gradients, scaled(trial.plain, 0))


def uncleared_memory(trial: Trial) -> Iterator[Seen]:
    with nan_in_new_memory():
        gradients = trial.gradient(trial.dy)
    yield Seen("when torch.empty hands out memory that holds NaN", gradients)


def create_graph(trial: Trial) -> Iterator[Seen]:
    with trial.session() as session:
        session.forward().backward(trial.dy, create_graph=True)
        gradients = session.gradients()
    yield Seen("under backward(create_graph=True)", gradients)


def offloading(trial: Trial) -> Iterator[Seen]:
    hooks = sys.modules["torch"].autograd.graph.saved_tensors_hooks
    with trial.session() as session:
        with hooks(lambda saved: saved.detach(), lambda saved: saved.clone()):
            once = session.forward()
        once.backward(trial.dy)
        gradients = session.gradients()
    yield Seen("when saved tensors come back as copies, as from offloading", gradients)


def batched_dy(trial: Trial) -> Iterator[Seen]:
    torch = sys.modules["torch"]
    with suppress(Refusal):  # few rules can be batched at all
        with trial.session() as session:
            once, leaves = session.forward(), [session.tensors[i] for i in session.leaves]
            batch = [torch.stack([-2 * dy, dy]) for dy in once.own(trial.dy)]
            found = torch.autograd.grad(once.outputs, leaves, batch, is_grads_batched=True)
        gradients = [both[1].to_dense().conj().resolve_conj() for both in found]
        yield Seen("for a batch of dy, as a Jacobian takes", gradients, ignored=trial.unseen)


USES = (
    Use(repeats, Habit.STATE, "Look for a race, or for memory that is never written"),
    Use(first_call, Habit.STATE, "Autotuning may leave its trial runs in the result"),
    Use(
        dy_unchanged,
        Habit.MEMORY,
        "Until it is mended, never add its output to another branch, as a residual does",
        is_always=True,
    ),
    Use(
        inputs_unchanged,
        Habit.MEMORY,
        "Until it is mended, pass it nothing that is read again, or that the layer before saves",
        is_always=True,
    ),
    Use(
        outputs_unchanged,
        Habit.MEMORY,
        "Until it is mended, never read the output after the backward pass",
        is_always=True,
    ),
    Use(
        two_forwards,
        Habit.STATE | Habit.SAVING,
        "What it saves seems to be shared between calls",
        may_raise=True,
    ),
    Use(
        second_backward,
        Habit.STATE | Habit.SAVING,
        "It seems to write over what it saved. Until it is mended, never retain its graph",
        may_raise=True,
    ),
    Use(
        two_steps,
        Habit.AUTOGRAD,
        "It may return a buffer that it reuses, or assign where it should add",
        may_raise=True,
    ),
    Use(used_twice, Habit.AUTOGRAD, "It seems to return a buffer that it reuses", may_raise=True),
    Use(inputs_as_given, Habit.AUTOGRAD, "It may assume strides, or that its inputs are distinct"),
    Use(dy_layouts, Habit.MEMORY, "Make dy contiguous, or pass all its strides to the kernel"),
    Use(
        output_changed,
        Habit.AUTOGRAD,
        "Save the output with save_for_backward, which guards it, and not as an attribute",
        may_raise=True,
    ),
    Use(frozen_inputs, Habit.SUBSETS, "One gradient seems to hang on whether another is wanted"),
    Use(unused_outputs, Habit.SUBSETS, "A missing dy stands for zeros, in that output only"),
    Use(no_cotangent, Habit.AUTOGRAD, "None stands for zeros", may_raise=True),
    Use(
        uncleared_memory,
        Habit.TENSORS,
        "Some entries are never written",
        may_raise=True,
        is_always=True,
    ),
    Use(create_graph, Habit.AUTOGRAD, "It may branch on torch.is_grad_enabled()", may_raise=True),
    Use(
        offloading,
        Habit.AUTOGRAD,
        "It may rely on a saved tensor's identity or attributes",
        may_raise=True,
    ),
    Use(
        updated_inputs,
        Habit.AUTOGRAD,
        "It may cache something by a tensor's identity or address",
        may_raise=True,
    ),
    Use(batched_dy, Habit.AUTOGRAD | Habit.SEARCHED, "It may write in place, or count axes"),
)
"""In the order in which they are tried. A leaf is blamed for the first that it fails."""


def skip_uses(names: Iterable[str]) -> list[str]:
    """Leave these uses out of the check in progress, and say so on its report."""
    names, known = [names] if isinstance(names, str) else list(names), [use.name for use in USES]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"skip names {unknown}, expected some of {known}")
    for name in names:
        scope().skipped_uses.add(name)
        skip(f"the use {name}", Refusal("it is named in skip="))
    return names


@contextmanager
def nan_in_new_memory() -> Iterator[None]:
    """PyTorch's deterministic mode fills new tensors with NaN, as a used allocator might."""
    torch = sys.modules["torch"]
    mode = torch.get_deterministic_debug_mode()
    with undoing() as undo:
        undo.set(torch.utils.deterministic, "fill_uninitialized_memory", True)
        undo.add(torch.set_deterministic_debug_mode, mode)
        torch.set_deterministic_debug_mode(mode or "warn")
        ignore_warnings(undo, ".*[dD]eterministic")
        yield


def _halves(count: int) -> Iterator[set[int]]:
    """Sets and then their complements: the first number alone, and enough to part any two."""
    everything, bits = set(range(count)), range(max(count - 1, 0).bit_length())
    sets = [{i for i in everything if i >> bit & 1} for bit in bits] + [{0}] * (count > 2)
    for part in sets:
        yield from (part, everything - part)


def _step(session: Session, dy: list[Array]) -> tuple[list[Array], list[Array]]:
    """The outputs of a forward pass, and the gradients after its backward pass."""
    once = session.forward()
    values = copies(once.outputs)
    once.backward(dy)
    return values, session.gradients()


def _require_same_function(trial: Trial, outputs: list[Array]) -> None:
    if not trial.has_values(outputs):
        raise Refusal("the function is another one in its second call")


_REVERSIBLE = (
    "the backward pass writes .grad itself, as a reversible network's does, which rebuilds its "
    "input from its output. So never change that output in place"
)
