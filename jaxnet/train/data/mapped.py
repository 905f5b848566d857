"""Reading a memory-mapped array so that the pages already read do not pile up in the process."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

WINDOW_BYTES = 16 * 2**20
"""How much of a file is touched before its pages are given back."""

HUGE_PAGE = 2 * 2**20
"""The most that the kernel maps at a touch of one byte."""


def is_mapped(array: Any) -> bool:
    """Whether `array` is a view of a file."""
    return isinstance(_owners(array)[-1], mmap.mmap)


def take_rows(array: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = array[rows]`. A file is read in one sweep from front to back."""
    values = np.asarray(array)
    if not is_mapped(array):
        out[:] = values[rows]
        return
    places = np.argsort(rows)
    rows, begin, reach = rows[places], 0, _rows_in_window(values)
    while begin < len(rows):
        near = int(np.searchsorted(rows, min(int(rows[begin]) + reach, len(values))))
        end = min(max(near, begin + WINDOW_BYTES // HUGE_PAGE), len(rows))
        out[places[begin:end]] = values[rows[begin:end]]
        release(array[rows[begin] : rows[end - 1] + 1])
        begin = end


def windows(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive rows of `array`, a window at a time."""
    array = np.atleast_1d(array)
    reach = _rows_in_window(array)
    for first in range(0, len(array), reach):
        yield (window := array[first : first + reach])
        release(window)


def release(view: Any) -> None:
    """Give back the pages under `view`, if it is of a file. They stay in the system's cache."""
    *arrays, mapping = _owners(view)
    # A private mapping may hold changes that the file does not, and they would be lost.
    shared = {getattr(array, "mode", None) for array in arrays} & {"r", "r+", "w+"}
    if isinstance(mapping, mmap.mmap) and shared and hasattr(mmap, "MADV_DONTNEED"):
        base = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
        low, high = (bound - base for bound in byte_bounds(view))
        low = max(low // HUGE_PAGE - 1, 0) * HUGE_PAGE
        mapping.madvise(mmap.MADV_DONTNEED, low, high - low + HUGE_PAGE)


def _rows_in_window(array: np.ndarray) -> int:
    return max(1, WINDOW_BYTES // max(1, array[:1].nbytes, abs(array.strides[0])))


def _owners(array: Any) -> list[Any]:
    """`array`, what it is a view of, and so on."""
    owners = [array]
    while isinstance(owners[-1], np.ndarray) and owners[-1].base is not None:
        owners.append(owners[-1].base)
    return owners
