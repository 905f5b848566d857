"""The line of source to blame for something that PyTorch does."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from jaxnet.core.programs.names import LIBRARIES, Frame

_CHECK, _TORCH = (
    f"{Path(file).parents[n]}{os.sep}" for file, n in ((__file__, 1), (torch.__file__, 0))
)
_RUNNER = str(Path(__file__).with_name("calls.py"))


def calling_frames() -> Iterator[FrameType]:
    """The frames of the code that is being checked, and of all that it calls, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _RUNNER:
        yield frame
        frame = frame.f_back


def current_line() -> Frame | None:
    """The innermost line in the code that is being checked: the user's, or else a library's.

    There is none in PyTorch's own backward pass.
    """
    frames = [
        a for a in calling_frames() if not a.f_code.co_filename.startswith((_CHECK, "<frozen"))
    ]
    written = [a for a in frames if not a.f_code.co_filename.startswith(_TORCH)]
    own = [a for a in written if not a.f_code.co_filename.startswith(LIBRARIES)]
    layers = [a for a in frames if a.f_code.co_name == "forward"]
    return next((Frame(a.f_code, a.f_lineno, 0) for a in own + written + layers), None)
