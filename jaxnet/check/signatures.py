"""What a report calls the user's function and its parameters."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
from jax.tree_util import SequenceKey, keystr

from jaxnet.core.programs.names import LIBRARIES, one_of


def is_module(item: object) -> bool:
    """Whether this is a `torch.nn.Module`."""
    return "torch" in sys.modules and isinstance(item, sys.modules["torch"].nn.Module)


def name_of(f: Callable[..., Any]) -> str:
    """A function's name. A PyTorch `Function.apply` goes by its class."""
    owner = getattr(f, "__self__", None)
    return str(getattr(owner if isinstance(owner, type) else f, "__name__", type(f).__name__))


def title_of(*functions: Callable[..., Any]) -> str:
    """What a report calls a rule: the first of its functions that has a name of its own."""
    titles = [name_of(f.func if isinstance(f, partial) else f) for f in functions]
    return next((title for title in titles if title != "<lambda>"), titles[0])


def definition_of(f: Any) -> tuple[str, int]:
    """The file and the line of a function, or of the backward rule that it carries."""
    if isinstance(f, partial):
        return definition_of(f.func)
    if isinstance(f, jax.custom_vjp | jax.custom_jvp):
        f = getattr(f, "bwd", None) or getattr(f, "jvp", None)
    code = getattr(inspect.unwrap(getattr(f, "forward", f)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def source_of(f: Any) -> str:
    """The same as `file.py:line`, or nothing if it has none."""
    return one_of([definition_of(f)])


def with_inner(source: str, rules: Iterable[tuple[str, object]]) -> str:
    """The place of a function, and of the rules that it calls. The fault may lie in either."""
    inner = one_of(rules)
    if not inner or inner == source:
        return source
    is_own = source and not os.path.abspath(source).startswith(LIBRARIES)
    return f"{source}, and calls another at {inner}" if is_own else inner


def label_of(names: Sequence[str], path: tuple[Any, ...]) -> str:
    """A leaf's name, from those of the arguments. After them come other leaves, each by a key."""
    if not names and not isinstance(path[0], SequenceKey):
        return "an operand"
    place = path[0].idx
    return names[place] + keystr(path[1:]) if place < len(names) else str(path[1].key)


def parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first parameters, or `args[i]` for those that have none."""
    names: list[str] = []
    with suppress(TypeError, ValueError):  # compiled code has no signature
        owner = getattr(f, "__self__", None)
        owner = owner if isinstance(owner, type) else f
        is_torch = type(owner).__module__.startswith("torch.") or hasattr(owner, "named_buffers")
        parameters = inspect.signature(getattr(owner, "forward", f) if is_torch else f).parameters
        names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        setup = getattr(owner, "setup_context", None)  # without its own, `forward` takes a context
        names = names[getattr(setup, "__module__", "") == "torch.autograd.function" :]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def closed_over(f: Callable[..., Any]) -> dict[str, Any]:
    """The variables from outside that a function names, and the attributes of those."""
    if isinstance(f, partial):
        return closed_over(f.func) | f.keywords | {"f": f.func}
    found = {"self": getattr(f, "__self__", f)}
    with suppress(TypeError, ValueError):  # it is no Python function, or a variable is unset
        variables = inspect.getclosurevars(f)
        found |= {**variables.globals, **variables.nonlocals}
    holders = (a for a in found.values() if not (inspect.ismodule(a) or hasattr(a, "parameters")))
    return {k: v for a in holders for k, v in getattr(a, "__dict__", {}).items()} | found
