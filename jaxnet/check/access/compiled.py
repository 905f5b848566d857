"""A function, its gradient rule and autodiff's gradient, compiled for one precision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxnet.check.access.adapters import (
    FEW_ENTRIES,
    NUMPY,
    adapter_of,
    is_float,
    is_slight,
    is_tensor,
)
from jaxnet.check.access.layout import Layout, Leaf
from jaxnet.check.access.sessions import Caller
from jaxnet.check.attempts import Refusal, optional, skip, users_code
from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.promotion import at_least, promote
from jaxnet.check.programs.running import afresh, fresh_jaxpr, jitted, runner
from jaxnet.core.programs.primitives import Jaxpr
from jaxnet.core.trees import Tree, cast_like, float_info, on_device, partition

Function: TypeAlias = Callable[[Tree, Tree], Tree]
"""`(args, fixed) -> output`, where `args` is a tree of floats and `fixed` is not differentiated."""

Pullback: TypeAlias = Callable[[Tree, Tree, list[Any]], list[Any]]
"""`(args, fixed, cotangents) -> gradients`, with an array for each float leaf of either side."""

FORWARD_LIMIT = 20_000
"""The most input entries that forward mode takes, since it runs once for each."""

BRAIN, SINGLE, DOUBLE = (float(float_info(t).eps) for t in (jnp.bfloat16, np.float32, np.float64))


@dataclass(frozen=True, eq=False)
class Subject:
    """What is to be checked.

    Attributes:
        function: The function.
        pullback: Its rule.
        reference: A trusted twin of `function`, to differentiate in its place.
        primal: The output as it comes out while `function` is differentiated.
        reference_pullback: The gradient of a reference that JAX cannot differentiate.
        caller: How a program calls it, if its other uses are to be tried.
        names: Those of its arguments, if `args` is a tuple of them.
        source: Where its rule is written, as `file.py:line`.
        order: 2 if `function` is the gradient of the user's.
        draws: Whether it draws numbers from a generator, which may give others in another dtype.
        declared_eps: `(args, fixed) ->` the precision that its framework says it computes in, or 0.
    """

    function: Function
    pullback: Pullback
    reference: Function | None = None
    primal: Function | None = None
    reference_pullback: Pullback | None = None
    caller: Caller | None = None
    names: Sequence[str] = ()
    source: str = ""
    order: int = 1
    draws: bool = False
    declared_eps: Callable[[Tree, Tree], float] = lambda args, fixed: 0.0
    _compiled: dict[Any, "Compiled"] = field(default_factory=dict, init=False)

    def compiled(self, args: Tree, fixed: Tree) -> "Compiled":
        """The programs for arguments of these types, compiled once."""
        leaves, structure = jax.tree.flatten((args, fixed))
        types = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
        key = (structure, types, jnp.result_type(float))
        if key not in self._compiled:
            self._compiled[key] = Compiled(self, args, fixed)
        return self._compiled[key]


class Task(NamedTuple):
    """A subject, the floats to differentiate and the fixed values."""

    subject: Subject
    floats: Tree
    fixed: Tree

    def but(self, **changes: Any) -> "Task":
        """The same with some of the subject's attributes changed."""
        return self._replace(subject=replace(self.subject, **changes))


def plain_cotangent(seed: int, output: int, shape: tuple[int, ...]) -> Any:
    """The one under which a gradient is differentiated again. It is exact in any dtype."""
    return np.random.default_rng([seed, output]).integers(4, 12, shape) / 8


def require_few_entries(count: int) -> None:
    """Refuse more input entries than forward mode takes."""
    if count > FORWARD_LIMIT:
        raise ValueError(
            f"forward mode got {count:,} input entries, expected at most {FORWARD_LIMIT:,}; "
            "use smaller inputs, or check_vjp"
        )


def settings(wide: bool) -> AbstractContextManager[Any]:
    """The JAX settings that a check runs under. The user's return when the block ends."""
    stack = ExitStack()
    for setting in jax.debug_nans, jax.debug_infs:
        if setting.value:
            stack.enter_context(setting(False))
    if wide:
        stack.enter_context(jax.enable_x64(True))
    return stack


def is_narrowed(tree: Tree) -> bool:
    """Whether JAX would round any of these floats to fewer bits."""
    floats = jax.tree.leaves(partition(tree)[0])
    return any(jnp.result_type(a) != getattr(a, "dtype", type(a)) for a in floats)


def widened(tree: Tree, floor: Any = np.float64) -> Tree:
    """The tree with no float narrower than `floor`."""

    def widen(leaf: Any) -> Any:
        on = adapter_of(leaf)
        dtype = at_least(on.dtype(leaf), floor)
        if not is_slight(leaf):
            with users_code():  # its device may have no such dtype, as Apple's have no float64
                return on.cast(leaf, dtype)
        array = np.asarray(leaf).astype(dtype)
        if not isinstance(leaf, jax.Array):
            return array
        return jax.device_put(array, leaf.sharding if leaf.committed else None)

    with settings(wide=floor == np.float64):
        return jax.tree.map(lambda leaf: widen(leaf) if is_float(leaf) else leaf, tree)


def jit_if_faithful(
    function: Callable[..., Any], *example: Any, reported: bool = False
) -> tuple[Any, Jaxpr | None]:
    """`function` compiled and its jaxpr, or as it is and None if `jit` would not be faithful.

    NumPy and PyTorch code cannot be traced, and a trace would freeze a function that draws its own
    random numbers. Any other cause may be `reported`. A real fault raises again in the call.
    """
    if not (any(map(is_tensor, jax.tree.leaves(example))) or is_narrowed(example)):
        try:
            (run, jaxpr), (again, _) = jitted(function, *example), fresh_jaxpr(function, *example)
            if jaxprs.same_constants(jaxpr, again):
                return run, jaxpr
        except Refusal as refusal:
            is_numpy = isinstance(refusal.__cause__, jax.errors.TracerArrayConversionError)
            if reported and not is_numpy:
                skip("a trace", refusal)

    def untraced(*args: Any) -> Tree:
        with afresh():
            results = function(*args)
            for leaf in jax.tree.leaves(results):
                if isinstance(leaf, jax.Array):
                    jax.block_until_ready(leaf)  # what JAX raises comes only once it is done
            return results

    return untraced, None


@dataclass(frozen=True)
class Program:
    """A function on lists of arrays, and its trace if it has one.

    If it is `wide` it needs float64, and if `trusted` its matmuls run at full precision.
    """

    function: Callable[..., Tree]
    jaxpr: Jaxpr | None
    wide: bool
    trusted: bool = False

    def __call__(self, *args: Any) -> Tree:
        with settings(self.wide), _precision(self.trusted):
            return self.function(*args)

    def promoted(self) -> "Program":
        """The same trace in float64. Code without a trace follows the dtype of its arguments."""
        if self.jaxpr is None:
            return self
        with settings(wide=True):
            jaxpr = promote(self.jaxpr)
        run = runner(jaxpr)
        return Program(lambda *args: run(_as_types(args, jaxpr.in_avals)), jaxpr, wide=True)


class Compiled:
    """A subject's programs for arguments of given types. By default, as the user runs them."""

    def __init__(
        self, subject: Subject, args: Tree, fixed: Tree, wide: bool = False, trusted: bool = False
    ) -> None:
        self.subject, self.wide, self.trusted = subject, wide, trusted
        self.args, self.fixed, self.inputs = args, fixed, Layout(args)
        self._kinds = [_kind(leaf) for leaf in jax.tree.leaves(args)]
        with settings(wide):
            self._example = list(map(_example, self.inputs.leaves)), fixed
        self._widenings: dict[Any, Widened] = {}

    @cached_property
    def function(self) -> Program:
        """The function or, if `trusted`, its reference."""
        function = self.subject.reference if self.trusted else None
        return self._program(self._on_leaves(function or self.subject.function))

    @cached_property
    def rule(self) -> Program | None:
        """The rule. As the user runs it, it is always there, and its errors are the user's."""
        return self._gradient_program(self.subject.pullback)

    @cached_property
    def primal(self) -> Program | None:
        """The function as its custom rules compute it, if it may have any."""
        jaxpr = self.function.jaxpr
        if self.subject.primal is None or (jaxpr and not jaxprs.rules_in(jaxpr.eqns)):
            return None
        return self._program(self._on_leaves(self.subject.primal))

    @cached_property
    def autodiff(self) -> Program | None:
        """The gradient of the function with its custom rules taken out, or of the reference."""
        if self.subject.reference and not self.trusted:
            twin = replace(self.subject, function=self.subject.reference, reference=None)
            return Compiled(twin, self.args, self.fixed, self.wide).autodiff
        if self.subject.reference_pullback:
            return self._tried(
                "the reference's gradient",
                lambda: self._gradient_program(self.subject.reference_pullback),
            )
        return self.differentiate()

    def differentiate(self, stops: bool = True) -> Program | None:
        """The gradient of what `without_rules` makes of the trace, if JAX can take it."""
        if (jaxpr := self.function.jaxpr) is None:
            return None
        plain = jaxpr_as_fun(jaxprs.without_rules(jaxpr, stops))

        def pullback(leaves: list[Any], fixed: Tree, cotangents: list[Any]) -> list[Any]:
            y, back = jax.vjp(lambda a: plain(*a, *jax.tree.leaves(fixed)), leaves)
            return list(back(cast_like(cotangents, y))[0])

        def program() -> Program:
            with settings(wide := self.function.wide):
                return Program(jitted(pullback, *self._example, self._ones())[0], None, wide)

        return self._tried("autodiff", program)

    def widened(self, traced_in: Any, runs_in: Any) -> "Widened":
        """The subject traced anew in one dtype, or not if that is None, and run in another."""
        if (traced_in, runs_in) not in self._widenings:
            source = self
            if traced_in or self.subject.reference:
                args, fixed = widened((self.args, self.fixed), traced_in or np.float16)
                source = Compiled(self.subject, args, fixed, traced_in == np.float64, trusted=True)
            self._widenings[traced_in, runs_in] = Widened(source, runs_in)
        return self._widenings[traced_in, runs_in]

    @cached_property
    def outputs(self) -> Layout:
        """The layout of the output's float leaves."""
        return Layout(self.function(*self._example))

    @cached_property
    def eps(self) -> float:
        """The precision of the coarsest dtype that the function is seen to compute in."""
        jaxpr = self.function.jaxpr
        leaves = [*self.inputs.leaves, *(jaxpr.out_avals if jaxpr else self.outputs.leaves)]
        dtypes = [*(leaf.dtype for leaf in leaves), *(jaxprs.rounded_to(jaxpr) if jaxpr else ())]
        return max(float(float_info(dtype).eps) for dtype in dtypes)

    @cached_property
    def declared_eps(self) -> float:
        """The precision that the function's framework says it computes in, or 0."""
        with optional("a look at the graph's dtypes"), users_code():
            return self.subject.declared_eps(self.args, self.fixed)
        return 0

    def tree(self, leaves: list[Any]) -> Tree:
        """The arguments, from their leaves."""
        typed = (kind(leaf) for kind, leaf in zip(self._kinds, leaves, strict=True))
        return self.inputs.structure.unflatten(typed)

    def _program(self, function: Callable[..., Tree], *more: Any) -> Program:
        with settings(self.wide), _precision(self.trusted):
            found = jit_if_faithful(function, *self._example, *more, reported=not self.trusted)
        return Program(*found, self.wide, self.trusted)

    def _gradient_program(self, pullback: Any) -> Program:
        jaxpr = self.function.jaxpr
        return self._program(
            lambda leaves, fixed, cotangents: pullback(self.tree(leaves), fixed, cotangents),
            list(jaxpr.out_avals) if jaxpr else self._ones(),
        )

    def _tried(self, what: str, make: Callable[[], Any]) -> Program | None:
        """A gradient program, if it can be made and runs."""
        with optional(what):
            program: Program = make()
            program(*self._example, self._ones())
            return program
        return None

    def _ones(self) -> list[Any]:
        with settings(self.wide):
            return list(map(_ones, self.outputs.leaves))

    def _on_leaves(self, function: Function) -> Callable[..., Tree]:
        return lambda leaves, fixed: jax.tree.map(_if_float, function(self.tree(leaves), fixed))


class Widened(Compiled):
    """The programs of `source`, which are never run as they are, in a wider dtype."""

    def __init__(self, source: Compiled, dtype: Any) -> None:
        args, fixed = widened((source.args, source.fixed), dtype)
        super().__init__(source.subject, args, fixed, dtype == np.float64, trusted=True)
        self.source = source

    @cached_property
    def function(self) -> Program:
        return self._widened(self.source.function)

    @cached_property
    def rule(self) -> Program | None:
        return self._tried(
            "the rule in a wider dtype",
            lambda: self.source.rule and self._widened(self.source.rule),
        )

    def _widened(self, program: Program) -> Program:
        """What was traced in float32 runs as it is, unless promotion refuses its foreign code."""
        promoted = program.promoted()
        return promoted if self.wide else program


def _if_float(leaf: Any) -> Any:
    return leaf if is_float(leaf) else None


def _precision(trusted: bool) -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest") if trusted else nullcontext()


def _example(leaf: Leaf) -> Any:
    """A leaf as the programs will get it: never weakly typed, nor the user's own NumPy array."""
    on = adapter_of(leaf.like)
    if on is NUMPY or getattr(leaf.like, "weak_type", False):
        return on.placed(np.array(leaf.like), leaf.like)
    return leaf.like


def _ones(leaf: Leaf) -> Any:
    on = adapter_of(leaf.like)
    on_host = leaf.size <= FEW_ENTRIES or is_slight(leaf.like)
    ones = np.ones(leaf.shape, leaf.dtype) if on_host else on.xp.ones_like(leaf.like)
    return on.placed(ones, leaf.like)


def _as_types(args: Tree, types: list[Any]) -> list[Any]:
    pairs = zip(jax.tree.leaves(args), types, strict=True)
    return [a if getattr(a, "dtype", None) == kind.dtype else widened(a) for a, kind in pairs]


def _kind(leaf: Any) -> Callable[[Any], Any]:
    """How to hand code that runs untraced the kind of array that its user gave it."""
    if isinstance(leaf, jax.Array):
        return on_device
    return lambda array: np.array(array) if isinstance(array, np.ndarray | np.generic) else array
