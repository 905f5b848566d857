"""The user's code may raise in any way. A check may do without what that costs, and says so.

Only what is raised inside `users_code`, which traces or runs that code, is ever caught. A fault in
the rest of a check comes out as it is.
"""

import functools
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import signature
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

LONGEST_CAUSE = 160
"""A report quotes the first sentence of an error, up to so many characters."""

_CALLBACKS = logging.getLogger("jax._src.callback")
"""It prints what a callback raises."""

_OUT_OF_MEMORY = re.compile(r"MemoryError|RESOURCE_EXHAUSTED|can't allocate memory")
"""Python's, XLA's and PyTorch's words for it. What a callback raises comes back as text."""


class Refusal(Exception):
    """The user's code raised this one's cause, or cannot be run in the way that was tried."""


@dataclass
class Scope:
    """What lasts for one public call.

    Attributes:
        check: The name of the check that the user called.
        skipped: For each thing that the check did without, why.
        notes: What else its report should say.
        skipped_uses: The names of the uses that it leaves out.
        programs: What it has traced or compiled of single operations.
        token: Sets its traces apart from those that JAX has kept.
    """

    check: str
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    skipped_uses: set[str] = field(default_factory=set)
    programs: dict[Any, Any] = field(default_factory=dict)
    token: object = field(default_factory=object)


_scope: ContextVar[Scope] = ContextVar("scope")


def scope() -> Scope:
    """That of the public call in progress."""
    return _scope.get()


def public(check: Callable[P, T]) -> Callable[P, T]:
    """Give a check its scope, and let a refusal that ends it out as the user's own exception."""
    parameters = signature(check).parameters
    options = [p.name for p in parameters.values() if p.kind == p.KEYWORD_ONLY]

    @functools.wraps(check)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        if "args" in parameters and (strays := [name for name in kwargs if name not in parameters]):
            given = ", ".join(f"{name}=..." for name in strays)
            raise TypeError(
                f"{check.__name__} got the keywords {strays}, expected some of {options}. To pass "
                f"them to f, call {check.__name__}(functools.partial(f, {given}), *args)"
            )
        outer = _scope.set(_scope.get(Scope(check.__name__)))
        try:
            return check(*args, **kwargs)
        except Refusal as refusal:
            cause = refusal.__cause__ or refusal
            if "args" in parameters and _is_packed(args[list(parameters).index("args") :], cause):
                cause = TypeError(
                    f"the function got one tuple, and raised {refusal}. Pass its arguments one by "
                    f"one: {scope().check}(f, a, b) or {scope().check}(f, *inputs)"
                )
                cause.__cause__ = refusal.__cause__
        finally:
            _scope.reset(outer)
        raise cause

    return call


def _is_packed(args: tuple[Any, ...], cause: BaseException) -> bool:
    """Whether the arguments seem to have come in one tuple, as `gradcheck` takes them."""
    is_tuple = len(args) == 1 and type(args[0]) is tuple
    return is_tuple and isinstance(cause, TypeError | AttributeError)


@contextmanager
def users_code() -> Iterator[None]:
    """Turn what is raised here into a `Refusal`, unless memory has run out."""
    _CALLBACKS.addFilter(silence := lambda _: False)
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, Refusal | MemoryError) or _OUT_OF_MEMORY.search(text):
            raise
        innermost = re.split(r"\n(?=\w*Error: )", text)[-1]  # a callback's has its traceback
        raise Refusal(textwrap.shorten(innermost.partition(". ")[0], LONGEST_CAUSE)) from error
    finally:
        _CALLBACKS.removeFilter(silence)


@contextmanager
def profiled(watcher: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Show each call and return of the user's Python code to `watcher`, as to a profiler."""
    earlier: Any = sys.getprofile()
    sys.setprofile(watcher)
    try:
        yield
    finally:
        getattr(earlier, "enable", lambda: sys.setprofile(earlier))()  # cProfile is no function


@contextmanager
def optional(what: str) -> Iterator[None]:
    """Go on without `what` if the user's code refuses it."""
    try:
        yield
    except Refusal as refusal:
        skip(what, refusal)


@contextmanager
def aside() -> Iterator[None]:
    """For experiments that only explain a verdict. What they do without is no news."""
    skipped = dict(scope().skipped)
    yield
    scope().skipped = skipped


def note(text: str) -> None:
    """Put a sentence on the report, once."""
    if text not in scope().notes:
        scope().notes.append(text)


def skip(what: str, refusal: Refusal) -> None:
    """Put on the report that the check did without `what`. The traceback goes to the log."""
    scope().skipped.setdefault(what, str(refusal))
    logging.getLogger("jaxnet").debug("the check does without %s", what, exc_info=refusal)
