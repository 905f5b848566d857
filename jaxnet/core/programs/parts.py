"""The parts of an equation, which JAX keeps in its parameters under names that may change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import primitives as p
from jax.extend.linear_util import wrap_init

from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has, hijax_of, programs_of


class While(NamedTuple):
    """A `while_loop`. Its operands are the test's constants, the body's, and then the carry."""

    test: Jaxpr
    body: Jaxpr
    test_constants: slice
    body_constants: slice
    carry: slice


class Scan(NamedTuple):
    """A `scan`. Its operands are constants, the carry, and then the arrays that it goes along."""

    body: Jaxpr
    order: range
    constants: int
    carried: int


class Shards(NamedTuple):
    """A `shard_map`. Its types say over which axes a value varies only if it `is_typed`."""

    body: Jaxpr
    mesh: Any
    axes: frozenset[Any]
    is_typed: bool
    in_specs: Sequence[Any]
    out_specs: Sequence[Any]


def while_of(equation: Equation) -> While:
    """The parts of a `while_loop`."""
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    places = slice(middle), slice(middle, end), slice(end, None)
    return While(params["cond_jaxpr"], params["body_jaxpr"], *places)


def bind_while(equation: Equation, test: Jaxpr, body: Jaxpr, operands: Sequence[Any]) -> Any:
    """The results of a `while_loop` with another test and body, which take the same constants."""
    params = equation.params | {"cond_jaxpr": test, "body_jaxpr": body}
    return p.while_p.bind(*operands, **params)


def scan_of(equation: Equation) -> Scan:
    """The parts of a `scan`."""
    body, length, reverse = (equation.params[key] for key in ("jaxpr", "length", "reverse"))

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(
            getattr(a.aval, "ndim", 0) == getattr(b, "ndim", 0)
            for a, b in zip(outer, inner, strict=True)
        )

    carried = unstacked(equation.outvars, body.out_avals)
    constants = unstacked(equation.invars, body.in_avals) - carried
    return Scan(body, range(length)[:: -1 if reverse else 1], constants, carried)


def shards_of(equation: Equation) -> Shards:
    """The parts of a `shard_map`."""
    keys = "jaxpr", "mesh", "newly_manual_axes", "check_vma", "in_specs", "out_specs"
    return Shards(*(equation.params[key] for key in keys))


def matrix_of(solve: Equation) -> tuple[Jaxpr, list[int]]:
    """The product that a `custom_linear_solve` inverts, and which of its operands that takes."""
    lengths = solve.params["const_lengths"]
    places = [*range(lengths.matvec), *range(sum(lengths), len(solve.invars))]
    return solve.params["jaxprs"].matvec, places


def called(equation: Equation) -> Jaxpr | None:
    """The program that an equation runs on all its operands, if it is a call."""
    if not has(equation, Trait.CALL):
        return None
    (program,) = programs_of(equation)
    return program


def python_of(equation: Equation) -> Callable[..., Any]:
    """The code that computes a hijax object, or a primitive from outside JAX."""
    if hijax := hijax_of(equation):
        return lambda *leaves: hijax.expand(*hijax.in_tree.unflatten(leaves))
    return lambda *leaves: equation.primitive.impl(*leaves, **equation.params)


def count_constants(rule: Equation) -> int:
    """How many of a rule's first operands are values that its function closed over."""
    return int(rule.params.get("num_consts", 0))


def chooses_platform(equation: Equation) -> bool:
    """Whether this is a `cond` with a branch for each kind of machine."""
    return bool(equation.params.get("branches_platforms"))


def takes_symbolic_zeros(rule: Equation) -> bool:
    """Whether a custom rule has asked to be told of zeros."""
    return bool(rule.params.get("symbolic_zeros"))


def mantissa_bits(equation: Equation) -> int | None:
    """What a `reduce_precision` keeps."""
    return equation.params["mantissa_bits"] if equation.primitive is p.reduce_precision_p else None


def is_reciprocal(equation: Equation) -> bool:
    """Whether it gives 1 / x."""
    return equation.primitive is p.integer_pow_p and equation.params["y"] == -1


def sums_first_axis(equation: Equation) -> bool:
    """Whether it sums down to one number, over the first axis among others."""
    if equation.primitive is p.dot_general_p:
        return not equation.outvars[0].aval.ndim
    is_sum = equation.primitive is p.reduce_sum_p and 0 in equation.params["axes"]
    return bool(is_sum and equation.outvars[0].aval.size == 1)


def is_derivative(equation: Equation) -> bool:
    """Whether it was made by `jax.grad` or the like."""
    return "jvp(" in str(equation.source_info.name_stack)


def operation_key(equation: Equation) -> Any:
    """What is equal for equations that do the same. A rule's parameters need not be hashable."""
    if has(equation, Trait.RULE | Trait.PYTHON):
        return equation
    return equation.primitive, tuple(equation.params.items()), equation.ctx


def apply(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """An equation's results for new operands, which are never donated. A rule stays attached."""
    params = dict(equation.params)
    if donated := params.get("donated_invars"):
        params["donated_invars"] = (False,) * len(donated)
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
    return list(results) if equation.primitive.multiple_results else [results]


def as_call(equation: Equation, program: Jaxpr) -> Equation:
    """A plain call of `program` in place of an equation."""
    inner = program.jaxpr  # a rule's debug info also names its static arguments, which a call lacks
    inner = inner.replace(debug_info=inner.debug_info.with_unknown_names())
    program = program.replace(jaxpr=inner)
    return equation.replace(primitive=p.closed_call_p, params={"call_jaxpr": program})


def for_float64(equation: Equation) -> Equation:
    """An equation whose types have been widened, without the settings that suit narrower ones."""
    params = dict(equation.params)
    if equation.primitive is p.reduce_precision_p:
        params |= {"exponent_bits": 11, "mantissa_bits": 52}
    if has(equation, Trait.KERNEL):  # no accelerator's compiler takes float64
        params |= {"interpret": True}
    if "precision" in params:  # it may name an algorithm for one dtype
        params |= {"precision": None}
    return equation.replace(params=params)


def with_own_lines(rule: Equation) -> Equation:
    """A rule whose backward pass is filed under its own lines. JAX uses the line of the call."""
    if (backward := rule.params.get("bwd")) is None:
        return rule
    no_traceback: Any = ()  # None would keep the one that is in force.

    def relocated(*arguments: Any) -> Any:
        with source_info_util.user_context(no_traceback):
            return backward.call_wrapped(*arguments)

    return rule.replace(
        params=rule.params | {"bwd": wrap_init(relocated, debug_info=backward.debug_info)}
    )


def varying_axes(aval: jax.core.ShapedArray) -> Any:
    """The axes of a `shard_map` over which a value differs, by its type."""
    return aval.manual_axis_type.varying
