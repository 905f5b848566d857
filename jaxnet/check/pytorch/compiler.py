"""Checking code under `torch.compile` without using up what the user's program may compile."""

import copy
import sys
from types import CodeType, FrameType
from typing import Any

import torch

from jaxnet.check.attempts import scope
from jaxnet.check.undo import UndoLog, ignore_warnings


def run_eagerly(undo: UndoLog) -> None:
    """Have `torch.compile` do nothing until the rollback, so that each operation can be seen."""
    if dynamo := _dynamo():
        undo.add(setattr, dynamo.eval_frame, "_stance", dynamo.eval_frame._stance)
        torch.compiler.set_stance("force_eager")


def is_compiled_call(frame: FrameType) -> bool:
    """Whether this is the frame of the wrapper that `torch.compile` puts around a function."""
    is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and "callback" in frame.f_code.co_freevars


def lift_recompile_limit() -> None:
    """Let this check compile as often as it needs, and forget at its end all that it compiled.

    Each dtype, layout and frozen input is another compilation, and a function may have only 8.
    Dynamo can only forget all compilations of a function together, so the user's next call of it
    compiles again.
    """
    if not (dynamo := _dynamo()) or dynamo in scope().kept:
        return
    undo, config = scope().undo_at_end, dynamo.config
    undo.add(_forget_since, _compilations(), copy.deepcopy(dynamo.pgo.get_code_state()))
    undo.set(config, "recompile_limit", config.accumulated_recompile_limit)
    undo.set(config, "suppress_errors", False)  # these two would fall back to eager in silence
    undo.set(config, "fail_on_recompile_limit_hit", True)
    ignore_warnings(undo, ".*global hooks on modules")  # the hook is the check's
    scope().kept.add(dynamo)


def _forget_since(before: dict[CodeType, int], shapes: dict[Any, Any]) -> None:
    """`shapes` is Dynamo's record of the sizes that it has seen, by which it makes them dynamic."""
    dynamo = _dynamo()
    if grown := [code for code, count in _compilations().items() if count > before.get(code, 0)]:
        dynamo.pgo.get_code_state().clear()
        dynamo.pgo.get_code_state().update(shapes)
    for code in grown:
        dynamo.eval_frame.remove_from_cache(code)


def _compilations() -> dict[CodeType, int]:
    """How many compiled versions each function has."""
    dynamo = _dynamo()
    codes = filter(None, (reference() for reference in dynamo.convert_frame.input_codes.seen))
    return {code: len(dynamo.eval_frame._debug_get_cache_entry_list(code)) for code in codes}


def _dynamo() -> Any:
    """The compiler, if the program has loaded it. Loading it takes seconds."""
    return sys.modules.get("torch._dynamo")
