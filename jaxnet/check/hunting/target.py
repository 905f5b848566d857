"""What is searched, as a function of a list of arrays."""

import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FrameType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.check.access.adapters import NUMPY, TORCH, is_float, is_tensor
from jaxnet.check.access.compiled import Subject, Task
from jaxnet.check.access.site import site_as_run, site_in
from jaxnet.check.access.sizes import size
from jaxnet.check.access.tensors import copied, has_tensors
from jaxnet.check.attempts import Refusal, optional, profile, skip, users_code
from jaxnet.check.engine import check
from jaxnet.check.hunting.fairness import Ordinary
from jaxnet.check.hunting.screen import Screen
from jaxnet.check.hunting.shapes import Shapes, breaks_indices, shapes_of, with_shapes
from jaxnet.check.hunting.values import Arrays
from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.running import afresh, fresh_jaxpr
from jaxnet.check.reports.report import Report
from jaxnet.check.signatures import label_of
from jaxnet.check.uses.table import nan_in_new_memory, uncleared_memory
from jaxnet.check.verdicts import values
from jaxnet.core.programs.primitives import Jaxpr
from jaxnet.core.trees import Tree, is_array, is_inexact, refill

LARGEST_ARRAY = 2**22
"""No shape is tried at which the program makes a larger array, as attention soon does."""

LONGEST_UNTRACED, LONGEST_UNROLLED = 2**11, 2**8
"""The longest axis for code whose arrays cannot be seen, and for code that grows with the axis."""

UNROLLED = 1.5
"""A trace that grows by this factor from one shape to another unrolls a loop."""


Outcome = Literal["ok", "wrong", "inconclusive", "failed", "unfair"]


def varies(leaf: Any) -> bool:
    """Whether a search may change this leaf. Keys, and settings that are not floats, stay."""
    if is_array(leaf):
        return not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) and (
            is_inexact(leaf) or leaf.dtype.kind in "biu"
        )
    return is_tensor(leaf) or isinstance(leaf, float | complex)


class Settings(NamedTuple):
    """The options of a search that every kind of target shares."""

    where: Callable[..., Any] | None
    rtol: float | None
    inexact: list[str]
    skip: list[str]
    seed: int


class Glimpse(NamedTuple):
    """The integers that some code holds or is passed, and the packages that it runs through."""

    integers: set[int]
    packages: set[str]


@dataclass(frozen=True, eq=False)
class Target:
    """One way of calling the user's code.

    Attributes:
        args: An ordinary example.
        names: The name of each argument.
        tasks: What the engine checks for given arguments.
        report: The public check of given arguments.
        call: That check's source text, with … for the arguments.
        settings: The search's options.
        mapped: If `vmap` applies, the target under it, for given axes and arguments.
        forward: If forward mode may apply, the target in it.
        varies: Whether the search gives a leaf other numbers.
    """

    args: tuple[Tree, ...]
    names: list[str]
    tasks: Callable[[tuple[Tree, ...]], list[Task]]
    report: Callable[[tuple[Tree, ...]], Report]
    call: str
    settings: Settings
    mapped: Any = None
    forward: "Target | None" = None
    varies: Callable[[Any], bool] = varies
    _subjects: dict[Hashable, Subject] = field(default_factory=dict, init=False)
    _screens: dict[Any, Screen] = field(default_factory=dict, init=False)
    _lengths: list[int] = field(default_factory=list, init=False)
    _accepted: dict[Shapes, bool] = field(default_factory=dict, init=False)

    @cached_property
    def example(self) -> Arrays:
        """The arrays of the ordinary example."""
        return [NUMPY.take(leaf) for leaf in jax.tree.leaves(self.args) if self.varies(leaf)]

    @cached_property
    def is_pytorch(self) -> bool:
        return has_tensors(self._tasks(self.example)[0].floats)

    def _dirty_memory(self) -> AbstractContextManager[None]:
        """Memory that a rule never writes then shows the same at every point."""
        fills = self.is_pytorch and uncleared_memory.__name__ not in self.settings.skip
        return nan_in_new_memory() if fills else nullcontext()

    @property
    def labels(self) -> list[str]:
        """The name of each array."""
        found = jax.tree.leaves_with_path(self.args)
        return [label_of(self.names, path) for path, leaf in found if self.varies(leaf)]

    def arguments(self, arrays: Arrays) -> tuple[Tree, ...]:
        """The arguments with other arrays, each of the kind that the user gave."""
        if arrays is self.example:  # only they have their layout, and share their memory
            return self.args
        given = iter(arrays)
        leaves = (
            like(next(given), leaf) if self.varies(leaf) else leaf
            for leaf in jax.tree.leaves(self.args)
        )
        return tuple(refill(self.args, leaves))

    def accepts(self, shapes: Shapes) -> bool:
        """Whether the function and its rule take these shapes, at a cost that is bearable."""
        longest, usual = (
            max(map(max, filter(None, s)), default=0) for s in (shapes, shapes_of(self.example))
        )
        if longest > max(self._longest_axis(), 2 * usual) or breaks_indices(self.example, shapes):
            return False
        if shapes not in self._accepted:
            self._accepted[shapes] = False
            with suppress(Refusal):  # refusing shapes is how it tells which axes go together
                arrays = with_shapes(
                    self.example, shapes, np.random.default_rng(self.settings.seed)
                )
                subject, floats, fixed = self._new_tasks(arrays)[0]

                def both_ways(floats: Tree) -> Any:
                    outputs = filter(is_float, jax.tree.leaves(subject.function(floats, fixed)))
                    return subject.pullback(floats, fixed, [0 * y + 1 for y in outputs])

                traced = fresh_jaxpr(both_ways, floats)[0] if self.programs else None
                if traced is None:
                    users_code()(both_ways)(floats)
                self._accepted[shapes] = traced is None or _largest(traced) <= self._most_entries
                if traced and min(map(min, filter(None, shapes)), default=0) > 1:
                    self._lengths.append(len(list(jaxprs.equations(traced))))
        return self._accepted[shapes]

    def _longest_axis(self) -> int:
        """A program that unrolls a loop over an axis is too slow to compile for a long one."""
        if not self.programs:
            return LONGEST_UNTRACED
        unrolls = self._lengths and max(self._lengths) > UNROLLED * min(self._lengths)
        return LONGEST_UNROLLED if unrolls else LARGEST_ARRAY

    @cached_property
    def _most_entries(self) -> int:
        return max([LARGEST_ARRAY, *(4 * _largest(program) for program in self.programs)])

    @cached_property
    def programs(self) -> list[Any]:
        """The traces of the function and of its rule at the example, if there are both."""
        subject, floats, fixed = self._tasks(self.example)[0]
        compiled = subject.compiled(floats, fixed)
        found = [compiled.function.jaxpr, compiled.rule and compiled.rule.jaxpr]
        return found if all(found) else []

    def screen(self, arrays: Arrays) -> Literal["outside", "clear", "suspect"]:
        """The cheap look. A point is outside if the function refuses it or is not finite there."""
        with optional("some points"):
            if (where := self.settings.where) and not holds(where, self.arguments(arrays)):
                return "outside"
            for subject, floats, fixed in self._tasks(arrays):
                if (compiled := subject.compiled(floats, fixed)) not in self._screens:
                    self._screens[compiled] = Screen(compiled, self._ordinary(0).eps)
                rng = np.random.default_rng(self.settings.seed)
                try:
                    with self._dirty_memory():
                        found = self._screens[compiled].look(floats, fixed, rng)
                except Refusal:  # by the function, which raises again here, or else by its rule
                    finite = site_in(compiled, floats, fixed).finite_outputs
                    found = "suspect" if finite == compiled.outputs.size else "outside"
                if found != "clear":
                    return found
            return "clear"
        return "outside"

    def judge(self, arrays: Arrays) -> Outcome:
        """The verdict of the full check, unless that failed to compare any gradient."""
        seed, rtol, rows = self.settings.seed, self.settings.rtol, []
        try:
            # A PyTorch task holds what the first call at its own point gave.
            tasks = self._new_tasks(arrays) if self.is_pytorch else self._tasks(arrays)
            for number, task in enumerate(tasks):
                with self._dirty_memory():
                    rows += check("", *task, seed, rtol=rtol, explain=False, hasty=self.is_kernel)
                if wrong := [row for row in rows if row.verdict == "wrong"]:
                    is_fair = arrays is self.example
                    is_fair = is_fair or self._ordinary(number).is_at_fault(task, wrong)
                    return "wrong" if is_fair else "unfair"
        except Refusal as refusal:
            skip("a verdict at some points", refusal)
            return "failed"
        if obstacles := [row.hint for row in rows if row.fails and row.index is None]:
            skip("a verdict at some points", Refusal(obstacles[0]))
            return "failed"
        return "inconclusive" if any(row.fails for row in rows) else "ok"

    def broadcasts(self, shapes: Shapes) -> bool:
        """Whether axes of 1 stand for the example's, and are not taken only by accident.

        JAX's own operations see to that.
        """
        if self.programs:
            return True
        short = with_shapes(self.example, shapes, np.random.default_rng(self.settings.seed))
        long = [
            np.broadcast_to(a, b.shape).copy() for a, b in zip(short, self.example, strict=True)
        ]
        with suppress(Refusal):
            first, second = (site_as_run(*self._new_tasks(a)[0]) for a in (short, long))
            same_shapes = [y.shape for y in first.y] == [y.shape for y in second.y]
            return same_shapes and not values.difference(second, first.y, "differs")
        return False

    @cached_property
    def glimpse(self) -> Glimpse:
        """What the Python code of one call shows."""
        integers, packages = set[int](), set[str]()

        def look(frame: FrameType, event: str, _: Any) -> None:
            if event == "call":
                held = *frame.f_code.co_consts, *frame.f_locals.values()
                integers.update(value for value in held if type(value) is int)
                packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])

        subject, floats, fixed = self._tasks(self.example)[0]
        call = partial(fresh_jaxpr, subject.function) if self.programs else subject.function
        with optional("a look at the function's code"), afresh():
            profile(look, partial(call, floats, fixed))
        return Glimpse(integers, packages)

    @property
    def is_kernel(self) -> bool:
        """Whether it launches a Triton kernel, which makes every call dear."""
        return self.is_pytorch and "triton" in self.glimpse.packages

    def time_of_pass(self) -> float:
        """Of one forward and one backward at the example, in seconds."""
        site = self._ordinary(0).site
        began = time.monotonic()
        size(site.on, site.gradient(site.compiled.rule, site.y))
        return time.monotonic() - began

    @cached_property
    def runs(self) -> bool:
        """Whether the function and its rule run at the example, as under a transformation."""
        with suppress(Refusal):
            site = site_as_run(*self._tasks(self.example)[0])
            site.gradient(site.compiled.rule, site.on.signs(site.y, np.random.default_rng(0)))
            return True
        return False

    @cached_property
    def _ordinaries(self) -> list[Ordinary]:
        return list(map(Ordinary, self._tasks(self.example)))

    def _ordinary(self, number: int) -> Ordinary:
        return self._ordinaries[min(number, len(self._ordinaries) - 1)]

    def _tasks(self, arrays: Arrays) -> list[Task]:
        """The tasks, with the subjects of an earlier point that differs only in its floats."""
        constants = tuple(a.tobytes() for a in arrays if not is_inexact(a))
        tasks = self._new_tasks(arrays)
        for number, task in enumerate(tasks):
            key = number, shapes_of(arrays), constants, jax.tree.structure(task[1:])
            tasks[number] = task._replace(subject=self._subjects.setdefault(key, task.subject))
        return tasks

    def _new_tasks(self, arrays: Arrays) -> list[Task]:
        args = self.arguments(arrays)
        with users_code():
            return self.tasks(args)


def holds(where: Callable[..., Any], args: tuple[Tree, ...]) -> bool:
    """Whether a condition is true, in every entry if it has several."""
    with users_code():
        result = where(*args)
    return bool(result.all() if hasattr(result, "all") else result)


def _largest(jaxpr: Jaxpr) -> int:
    results = (v.aval for equation in jaxprs.equations(jaxpr) for v in equation.outvars)
    return max((getattr(aval, "size", 0) for aval in results), default=0)


def like(array: Any, leaf: Any) -> Any:
    """A NumPy array as the same kind of thing as a leaf."""
    if is_tensor(leaf):
        tensor = TORCH.placed(array, leaf)
        if tensor.shape == leaf.shape:
            tensor = copied(tensor, leaf)
            tensor.__dict__.update(vars(leaf))
        return tensor.requires_grad_(leaf.requires_grad)
    if isinstance(leaf, jax.Array):
        return jnp.asarray(array)
    return array if is_array(leaf) or array.ndim else array.item()
