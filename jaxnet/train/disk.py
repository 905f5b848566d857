"""Files that are whole or absent, whenever the process or the machine dies."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write a draft beside `path`, flush it to the disk, and only then give it the name."""
    path = path.resolve()  # write through a link, rather than replace it
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _flush(path.parent)


def remove_drafts(folder: Path, pattern: str) -> None:
    """Delete what killed writers left of the files that match `pattern`."""
    for draft in folder.glob(f".{pattern}.*.tmp"):
        draft.unlink()


def make_folder(folder: Path) -> None:
    """Create `folder` and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _flush(folder.parent)


if sys.platform == "win32":  # a folder cannot be opened there, to flush or to lock

    def _flush(folder: Path) -> None:
        pass

    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Does nothing."""
        yield

else:
    import fcntl

    def _flush(folder: Path) -> None:
        with _opened(folder) as descriptor:
            os.fsync(descriptor)

    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Hold `folder`, or raise `BlockingIOError`. The lock dies with its process."""
        with _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    @contextmanager
    def _opened(folder: Path) -> Iterator[int]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
