"""The user's code may raise in any way. A check may do without what that costs, and says so.

Only what is raised inside `users_code`, which traces or runs that code, is ever caught. A fault in
the rest of a check comes out as it is.
"""

import functools
import logging
import re
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from inspect import signature
from itertools import count
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import jax

from jaxnet.check.objects import Snapshot, references_from
from jaxnet.check.signatures import is_module
from jaxnet.check.undo import UndoLog, close_stranded_blocks

P = ParamSpec("P")
T = TypeVar("T")

LONGEST_CAUSE = 160
"""A report quotes the first sentence of an error, up to so many characters."""

_CALLBACKS = logging.getLogger("jax._src.callback")
"""It prints what a callback raises."""

_OUT_OF_MEMORY = re.compile(r"MemoryError|RESOURCE_EXHAUSTED|can't allocate memory")
"""Python's, XLA's and PyTorch's words for it. What a callback raises comes back as text."""


_JAX_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.debug_nans,
    jax.debug_infs,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
)
"""Those that a check changes on its way."""

_ONE_AT_A_TIME = threading.RLock()
"""Checks change settings that all threads share, so each must find them as the user has them."""


class Unsupported(TypeError):
    """The user's program is of a kind that no verdict would be true of. It ends the check."""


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
        undo: Takes back what it changes for a block; see `undoing`.
        undo_at_end: Takes back what it changes until it returns.
        kept: Keys for what `undo_at_end` is known to put back.
        serials: Numbers that it has not used yet, with room between them.
    """

    check: str
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    skipped_uses: set[str] = field(default_factory=set)
    programs: dict[Any, Any] = field(default_factory=dict)
    token: object = field(default_factory=object)
    undo: UndoLog = field(default_factory=UndoLog)
    undo_at_end: UndoLog = field(default_factory=UndoLog)
    kept: set[Any] = field(default_factory=set)
    serials: Iterator[int] = field(default_factory=lambda: count(step=16))


_scope: ContextVar[Scope] = ContextVar("scope")


def scope() -> Scope:
    """That of the public call in progress."""
    return _scope.get()


def public(check: Callable[P, T]) -> Callable[P, T]:
    """Give a check its scope, and let a refusal that ends it out as the user's own exception.

    However it ends, it leaves all settings, and the layers that it was given, as they were.
    """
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
        try:
            if _scope.get(None):  # one check makes use of another
                return check(*args, **kwargs)
            with _ONE_AT_A_TIME:
                return copy_context().run(_in_new_scope, check, args, kwargs)
        except Refusal as refusal:
            cause = refusal.__cause__ or refusal
            if "args" in parameters and _is_packed(args[list(parameters).index("args") :], cause):
                name = _scope.get(Scope(check.__name__)).check
                cause = TypeError(
                    f"the function got one tuple, and raised {refusal}. Pass its arguments one by "
                    f"one: {name}(f, a, b) or {name}(f, *inputs)"
                )
                cause.__cause__ = refusal.__cause__
        raise cause

    return call


def _in_new_scope(check: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    __tracebackhide__ = True
    _scope.set(new := Scope(check.__name__))
    try:
        with undoing() as undo:
            undo.add(new.undo_at_end.roll_back)
            _keep_settings(new.undo_at_end)
            _keep_layers(new.undo_at_end, [*args, *kwargs.values()])
            return check(*args, **kwargs)
    except BaseException as error:
        close_stranded_blocks(error)
        raise
    finally:
        new.undo.roll_back()  # Ctrl-C may have kept `undoing` from it


def _keep_settings(undo: UndoLog) -> None:
    """Mend at the end whatever a `with` block left changed because Ctrl-C cut it short."""
    for setting in _JAX_SETTINGS:
        undo.add(setting.set_local, setting.get_local())
    undo.set(_CALLBACKS, "disabled", True)


def _keep_layers(undo: UndoLog, given: list[Any]) -> None:
    """Put back the state of each object with a `forward` or a `backward` that the given ones reach.

    A PyTorch module is put back after every call instead.
    """

    def is_pytorchs(item: Any) -> bool:
        return is_module(item) or hasattr(type(item), "__torch_function__")

    def is_layer(item: Any) -> bool:
        has_pass = hasattr(type(item), "forward") or hasattr(type(item), "backward")
        return has_pass and not is_pytorchs(item)

    reached = given + [reference.value for reference in references_from(given, is_pytorchs)]
    if layers := {id(item): item for item in reached if is_layer(item)}:
        snapshot = Snapshot(layers.values(), is_pytorchs)
        undo.add(snapshot.restore)
        undo.add(snapshot.copy_arrays())


@contextmanager
def undoing() -> Iterator[UndoLog]:
    """A block at whose end all that it has added to the log is taken back."""
    undo = scope().undo
    length = len(undo)
    try:
        yield undo
    except BaseException as error:
        close_stranded_blocks(error)
        raise
    finally:
        undo.roll_back(length)


def _is_packed(args: tuple[Any, ...], cause: BaseException) -> bool:
    """Whether the arguments seem to have come in one tuple, as `gradcheck` takes them."""
    is_tuple = len(args) == 1 and type(args[0]) is tuple
    return is_tuple and isinstance(cause, TypeError | AttributeError)


@contextmanager
def users_code() -> Iterator[None]:
    """Turn what is raised here into a `Refusal`, unless memory has run out."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, Refusal | Unsupported | MemoryError) or _OUT_OF_MEMORY.search(text):
            raise
        innermost = re.split(r"\n(?=\w*Error: )", text)[-1]  # a callback's has its traceback
        raise Refusal(textwrap.shorten(innermost.partition(". ")[0], LONGEST_CAUSE)) from error


def profile(watcher: Callable[[FrameType, str, Any], None], call: Callable[[], object]) -> None:
    """Show `watcher` each Python call and return that `call()` makes, also under a debugger."""
    earlier: Any = sys.getprofile()
    if not (earlier is None or callable(earlier) or hasattr(earlier, "enable")):
        raise Refusal("a profiler is running that could not be started again")

    def profiled() -> None:
        with undoing() as undo:
            undo.add(getattr(earlier, "enable", lambda: sys.setprofile(earlier)))  # as cProfile
            sys.setprofile(watcher)
            call()

    sys.call_tracing(profiled, ())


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
