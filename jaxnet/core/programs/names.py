"""What to call the things in a traced program: rules, their operands, and lines of source."""

import inspect
import linecache
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax.extend.core import primitives as p

from jaxnet.core.programs.parts import called, matrix_of
from jaxnet.core.programs.primitives import Equation, Jaxpr, hijax_of

_WRAPPERS = (os.path.join("_src", "custom_derivatives.py"), os.path.join("equinox", "_ad.py"))
"""Files that wrap a user's function in one of theirs, whose name says nothing."""

_JAX, _JAXNET = Path(jax.__file__).parent, Path(__file__).parents[2]
_PLUMBING = tuple(
    f"{folder}{os.sep}" for folder in (_JAX, _JAXNET / "check", _JAXNET / "core" / "programs")
)
_JAXS_MATHS = re.compile(r"jax.(_src.(lax|nn|numpy|scipy)|experimental)\b")
LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib"))


class Frame(NamedTuple):
    """A place in the source at which an equation was made."""

    code: CodeType
    line: int
    column: int

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line)

    def __str__(self) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{self.line}"


def user_frame(calls: Sequence[Equation]) -> Frame | None:
    """The innermost line behind these nested equations: the user's, or else a library's."""
    stack = [entry for equation in reversed(calls) for entry in _stack(equation)]
    written = [entry for entry in stack if not _is_plumbing(entry[0])]
    own = [entry for entry in written if not entry[0].co_filename.startswith(LIBRARIES)]
    inside_jax = [entry for entry in stack[::-1] if _JAXS_MATHS.search(entry[0].co_filename)]
    for code, offset in own + written + inside_jax:
        line, _, column, _ = next(islice(code.co_positions(), offset // 2, None))
        return Frame(code, line or code.co_firstlineno, column or 0)
    return None


def rule_name(rule: Equation) -> str:
    """`name at folder/file.py:line`: of its function, or else of the place where it is called."""
    name, file, line = _definition(rule)
    if code := _code(rule):
        name, file, line = code.co_name, code.co_filename, str(code.co_firstlineno)
    elif (not file or file.endswith(_WRAPPERS)) and (frame := user_frame([rule])):
        if file and (call := re.match(r"(\w+\.)*(\w+)\(", frame.text[frame.column :])):
            name = call[2]  # The wrapped function left no trace, but it was called by a name.
        file, line = frame.code.co_filename, str(frame.line)
    return named_at(name, file, line)


def named_at(name: str, file: str, line: object) -> str:
    """`name at folder/file.py:line`, or the name alone if there is no file."""
    return f"{name} at {os.sep.join(file.split(os.sep)[-2:])}:{line}" if file else name


def backward_of(rule: Equation) -> tuple[str, str]:
    """The file and the line of a rule's derivative, or else of its function."""
    derivative = rule.params.get("bwd") or rule.params.get("jvp_jaxpr_fun")
    place = str(derivative and derivative.debug_info.func_src_info).partition(" at ")[2]
    file, _, line = place.rpartition(":")
    return (file, line) if file and not file.endswith(_WRAPPERS) else _definition(rule)[1:]


def one_of(places: Iterable[tuple[str, object]]) -> str:
    """`file.py:line` for each of a few places that are the user's, or else that of a lone one."""
    known = [place for place in dict.fromkeys(places) if not place[0].startswith(_PLUMBING)]
    own = [place for place in known if place[0] and not place[0].startswith(LIBRARIES)]
    shown = own if 0 < len(own) <= 3 else known * (len(known) == 1)
    return " or ".join(
        f"{file.removeprefix(os.getcwd() + os.sep)}:{n}" for file, n in shown if file
    )


def operation_name(equation: Equation) -> str:
    """The name of a jitted function, or else of the primitive."""
    return str(equation.params.get("name") or equation.primitive)


def argument_names(f: Callable[..., Any], args: tuple[Any, ...]) -> Sequence[str]:
    """A name for each leaf of the arguments, such as `params['w']`."""
    return jax.api_util.debug_info("jaxnet", f, args, {}).arg_names or ()


def input_names(jaxpr: Jaxpr) -> list[str]:
    """The parameter that each input is passed as, or "" where only a wrapper has named it."""
    given = jaxpr.debug_info.arg_names or ()
    return ["" if name.startswith(("args[", "flat_args[", "arrays[")) else name for name in given]


def operand_names(rule: Equation) -> list[str]:
    """The parameter that each operand is passed as, or "" where there is none."""
    count, params, names = len(rule.invars), rule.params, []
    if rule.primitive is p.linear_solve_p:
        unknowns = len(matrix_of(rule)[0].out_avals)
        names = ["b"] if unknowns == 1 else [f"b[{i}]" for i in range(unknowns)]
    elif function := _function(rule):
        # A custom_vjp keeps the names only with its forward rule, or in a jit that it wraps.
        jits = [e.params["jaxpr"].jaxpr for e in function.eqns if _is_whole_jit(e, function)]
        traces = (*jits, function.jaxpr, params.get("fwd_jaxpr_thunk", function.jaxpr))
        lists = (trace.debug_info.arg_names or () for trace in traces)
        names = list(next((found for found in lists if 0 < len(found) <= count), ()))
    elif len(taken := inspect.getfullargspec(rule.primitive.impl).args) == count:
        names = taken
    # A wrapper takes the function's arguments as one tuple, or only the first of them.
    packed = [re.match(r"(?:dynamic\[0\]|\w+)\[(\d+)\]|diff_array_vjp_arg", name) for name in names]
    code = _code(rule)
    given = code.co_varnames[: code.co_argcount] if code else ()
    own = [*given, inspect.getargs(code).varargs] if code else []
    for i, match in enumerate(packed):
        if match and int(match[1] or 0) < len(given) and names[i].partition("[")[0] not in own:
            names[i] = given[int(match[1] or 0)] + names[i][match.end() :]
    return ([""] * count + names)[-count:]


def _function(rule: Equation) -> Any:
    """The trace of the function that a rule was written for, if there is one."""
    if hijax := hijax_of(rule):
        traced = getattr(getattr(hijax, "prim", hijax), "traced", None)
        return traced and traced.jaxpr
    return None if _is_root(rule) else called(rule)


def _is_whole_jit(equation: Equation, function: Any) -> bool:
    """Whether the function of a rule is itself this jitted function."""
    name = str(function.jaxpr.debug_info.func_src_info).partition(" at ")[0]
    return bool(equation.primitive is p.jit_p and equation.params["name"] == name)


def _is_root(rule: Equation) -> bool:
    return any(code.co_name == "custom_root" for code, _ in _stack(rule))


def _definition(rule: Equation) -> tuple[str, str, str]:
    """The name, file and line of that function, or only the name of the primitive."""
    if function := _function(rule):
        name, _, place = str(function.jaxpr.debug_info.func_src_info).partition(" at ")
        return name, *place.rpartition(":")[::2]
    if _is_root(rule):
        return "custom_root", "", ""
    return type(hijax).__name__ if (hijax := hijax_of(rule)) else rule.primitive.name, "", ""


def _code(rule: Equation) -> CodeType | None:
    """The code of that function, inside any wrapper, from the stack of an equation that it made."""
    name, file, _ = _definition(rule)
    for equation in _function(rule).eqns if file else ():
        inward = [code for code, _ in reversed(_stack(equation))]
        for i, code in enumerate(inward):
            if (code.co_name, code.co_filename) == (name, file):
                inner = (code for code in inward[i:] if not _is_plumbing(code))
                return next(inner, None) if file.endswith(_WRAPPERS) else code
    return None


def _stack(equation: Equation) -> list[tuple[CodeType, int]]:
    """The calls that made an equation, from the innermost out to the function being traced."""
    traceback = equation.source_info.traceback
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []


def _is_plumbing(code: CodeType) -> bool:
    return code.co_filename.startswith(_PLUMBING) or code.co_filename.endswith(_WRAPPERS)
