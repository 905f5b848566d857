"""Files that are whole or absent, whenever the process or the machine dies."""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

UNSUPPORTED = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.ENOLCK,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
}
"""How a file system, such as a network share, says that it cannot sync, lock or keep a mode."""


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded. A URL is refused, as it would name a local folder such as `gs:`."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text := os.fspath(path)):
        raise ValueError(
            f"{name} is the URL {text!r}, expected a local path; mount the storage, or copy "
            "the files there afterwards"
        )
    return Path(path).expanduser()


def write_atomically(path: Path, content: bytes) -> None:
    """Write a draft beside `path`, flush it to the disk, and only then give it the name."""
    path = path.resolve()  # write through a link, rather than replace it
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    old = path.stat() if path.exists() else None
    try:
        # The draft is its owner's alone until it has the old file's group and permissions.
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _inherit(draft, old)
            file.write(content)
            file.flush()
            with _where_supported():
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


def _inherit(draft: Path, old: os.stat_result) -> None:
    with _where_supported():
        if draft.stat().st_gid != old.st_gid:
            shutil.chown(draft, group=old.st_gid)
        draft.chmod(stat.S_IMODE(old.st_mode))


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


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
        with _where_supported(), _opened(folder) as descriptor:
            os.fsync(descriptor)

    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Hold `folder`, or raise `BlockingIOError`. The lock dies with its process."""
        with _opened(folder) as descriptor:
            _locks.add(descriptor)
            try:
                with _where_supported():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield
            finally:
                _locks.discard(descriptor)
                with _where_supported():
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # whoever may yet share it

    def _let_go_in_child() -> None:
        """A forked worker shares its parent's locks, and may outlive a parent that is killed."""
        while _locks:
            with _opened(Path(os.devnull)) as nothing:
                os.dup2(nothing, _locks.pop(), inheritable=False)

    _locks: set[int] = set()
    os.register_at_fork(after_in_child=_let_go_in_child)

    @contextmanager
    def _opened(folder: Path) -> Iterator[int]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
