"""The line of source to blame for something that PyTorch does."""

import inspect
import os
from pathlib import Path
from types import FrameType

import torch

from jaxnet.core.programs.names import LIBRARIES, Frame

_CHECK, _TORCH = (
    f"{Path(file).parents[n]}{os.sep}" for file, n in ((__file__, 1), (torch.__file__, 0))
)
_RUNNER = str(Path(__file__).with_name("calls.py"))


def current_line() -> Frame | None:
    """The innermost line in the code that is being checked: the user's, or else a library's.

    There is none in PyTorch's own backward pass.
    """
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != _RUNNER:
        frames += [frame] * (not frame.f_code.co_filename.startswith((_CHECK, "<frozen")))
        frame = frame.f_back
    written = [a for a in frames if not a.f_code.co_filename.startswith(_TORCH)]
    own = [a for a in written if not a.f_code.co_filename.startswith(LIBRARIES)]
    layers = [a for a in frames if a.f_code.co_name == "forward"]
    return next((Frame(a.f_code, a.f_lineno, 0) for a in own + written + layers), None)
