"""Reading a memory-mapped array so that the pages already read do not pile up in the process."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import chex  # type: ignore[import-untyped, unused-ignore]
import numpy as np
from numpy.lib.array_utils import byte_bounds

WINDOW_BYTES = 16 * 2**20
"""How much of a file is touched before its pages are given back."""

HUGE_PAGE = 2 * 2**20
"""The most that the kernel maps at a touch of one byte."""

LONG_ROW_BYTES = 512
"""A shorter row is not worth a buffer of its own in a system call."""

MOST_BUFFERS = 1024
"""Linux's limit for one such call."""

MAPS = Path("/proc/self/maps")


def is_mapped(array: Any) -> bool:
    """Whether `array` is a view of a file."""
    return isinstance(_owners(array)[-1], mmap.mmap)


@contextmanager
def row_reader(array: Any) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
    """Yields a function `(rows, out)` that does `out[:] = array[rows]`."""
    if not is_mapped(array):
        values = np.asarray(array)
        yield lambda rows, out: np.copyto(out, values[rows])
    elif array.flags.c_contiguous and array[:1].nbytes >= LONG_ROW_BYTES and (at := _place(array)):
        with at[0].open("rb", buffering=0) as file:
            yield partial(_read_rows, file, at[1], array.dtype)
    else:
        yield partial(_sweep_rows, array)


def windows(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive rows of `array`, a window at a time."""
    array = np.atleast_1d(array)
    reach = _rows_in_window(array)
    for first in range(0, len(array), reach):
        yield readable(window := array[first : first + reach])
        release(window)


def readable(view: Any) -> Any:
    """Some rows of an array, as they are or, if they lie all over a file, as a copy in memory."""
    if not _lies_by_columns(view):
        return view
    rows = np.empty_like(view, subok=False)
    _copy(view, rows)
    return np.ascontiguousarray(rows)


def by_rows(array: Any) -> Any:
    """`array` or, if its file holds it column by column, a temporary file that holds it by rows.

    Each piece of shuffled rows would otherwise take a pass over the whole file.
    """
    if not _lies_by_columns(array):
        return array
    with tempfile.TemporaryFile(prefix="jaxnet-rows-") as file:  # it lives as long as its mapping
        for window in windows(array):
            file.write(window.reshape(-1).view(np.uint8).data)
        file.flush()
        return np.memmap(file, array.dtype, "r", shape=array.shape)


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


def _read_rows(
    file: BinaryIO, offset: int, dtype: np.dtype, rows: np.ndarray, out: np.ndarray
) -> None:
    """One system call for each stripe. It spares mapping pages, which slows every other thread."""
    chex.assert_equal(out.dtype, dtype)  # the bytes are copied as they are
    places, lines = np.argsort(rows), out.reshape(len(out), -1).view(np.uint8)
    rows, buffers, width = rows[places], [lines[p] for p in places.tolist()], lines.shape[1]
    cuts = np.flatnonzero(np.diff(rows) != 1) + 1
    for begin, end in pairwise(
        sorted({*cuts.tolist(), *range(0, len(rows), MOST_BUFFERS), len(rows)})
    ):
        size = os.preadv(file.fileno(), buffers[begin:end], offset + int(rows[begin]) * width)
        if size != (end - begin) * width:
            raise OSError(f"{file.name} is shorter than the array that is mapped from it")


def _place(array: np.ndarray) -> tuple[Path, int] | None:
    """The file that `array` is a shared view of, and where in it the array starts.

    Only Linux tells which file that is. Its name may have passed to another since.
    """
    address = byte_bounds(array)[0]
    for line in MAPS.read_bytes().splitlines() if MAPS.exists() else ():
        span, access, offset, _, inode, *name = line.split(maxsplit=5)
        low, high = (int(bound, 16) for bound in span.split(b"-"))
        if low <= address < high and access.endswith(b"s") and name:
            path = Path(os.fsdecode(name[0]))
            if path.is_file() and path.stat().st_ino == int(inode):
                return path, int(offset, 16) + address - low
    return None


def _sweep_rows(array: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Through the mapping, from front to back."""
    values = np.asarray(array)
    places = np.argsort(rows)
    rows, begin, reach = rows[places], 0, _rows_in_window(values)
    while begin < len(rows):
        near = int(np.searchsorted(rows, min(int(rows[begin]) + reach, len(values))))
        end = min(max(near, begin + WINDOW_BYTES // HUGE_PAGE), len(rows))
        out[places[begin:end]] = values[rows[begin:end]]
        release(array[rows[begin] : rows[end - 1] + 1])
        begin = end


def _lies_by_columns(array: Any) -> bool:
    """Whether a file holds it as it does an array in Fortran order, or a transpose."""
    if not (is_mapped(array) and array.size):
        return False
    return any(
        n > 1 and abs(step) > abs(array.strides[0])
        for n, step in zip(array.shape, array.strides, strict=True)
    )


def _copy(view: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = view`, touching no more than a window of the file at a time."""
    spans = [abs(step) * (n - 1) for n, step in zip(view.shape, view.strides, strict=True)]
    if sum(spans) <= WINDOW_BYTES:
        out[...] = view
        release(view)
        return
    halves = (np.array_split(a, 2, int(np.argmax(spans))) for a in (view, out))
    for part, place in zip(*halves, strict=True):
        _copy(part, place)


def _rows_in_window(array: np.ndarray) -> int:
    return max(1, WINDOW_BYTES // max(1, array[:1].nbytes, abs(array.strides[0])))


def _owners(array: Any) -> list[Any]:
    """`array`, what it is a view of, and so on."""
    owners = [array]
    while isinstance(owners[-1], np.ndarray) and owners[-1].base is not None:
        owners.append(owners[-1].base)
    return owners
