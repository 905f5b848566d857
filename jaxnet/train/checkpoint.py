"""The folder in which `fit` keeps a run.

Each call of `fit` has a file of its own, named after the epoch that it starts from. So a script
with several calls finds, when it runs again, the result of each.
"""

from contextlib import ExitStack
from pathlib import Path
from time import monotonic

import numpy as np

from jaxnet.objective import Batch
from jaxnet.train.descent import Descent
from jaxnet.train.disk import locked, make_folder, remove_drafts, write_atomically
from jaxnet.train.file_format import Contents, decode, digest, encode
from jaxnet.train.fingerprint import differences, fingerprint
from jaxnet.train.run import CheckpointError, History, Run, SaveError
from jaxnet.train.storage import NOTES, flatten, unflatten
from jaxnet.train.team import Team

FILE = "from-epoch-{}.safetensors"

LEAST_SECONDS = 1.0
"""The shortest time between saves."""

PATIENCE = 50
"""Training goes on for this many times as long as the last save took, so saving costs 2%."""

BYTES_PER_SECOND = 2e8
"""A guess at the speed of the first save."""

WORDS = {
    "start": "start (the network's parameters or state, the key, or the optimiser's state)",
    "validation": "validation data",
    "batch_size": "batch size",
    "objective": "network or loss",
    "optimizer": "optimiser or schedule",
}


class Checkpoint:
    """The file of one call of `fit`. Only the team's leader touches the disk."""

    def __init__(
        self,
        folder: Path,
        team: Team,
        descent: Descent,
        start: Run,
        data: Batch,
        validation: Batch | None,
    ) -> None:
        self._folder, self._team, self._start, self._data = folder, team, start, data
        self._path = folder / FILE.format(int(start.epoch))
        self._fingerprint = fingerprint(descent, start, data, validation)
        self._saved_epoch = int(start.epoch)
        self._wait(sum(a.nbytes for a in flatten(start).arrays.values()) / BYTES_PER_SECOND)

    def resume(self, epochs: int, stack: ExitStack) -> tuple[Run, History] | None:
        """Lock the folder until `stack` closes, and return what it holds of this call."""
        content = self._team.by_leader(lambda: self._open(epochs, stack))
        if content is None:
            return None
        contents = decode(content, self._path)
        run, notes = unflatten(contents, self._start, self._path), _notes(contents)
        self._saved_epoch = int(run.epoch)
        return run, History(notes["loss"], notes.get("validation_loss"))

    def is_due(self) -> bool:
        """Whether enough time has passed to pay for a save."""
        return monotonic() >= self._next_save

    def save(self, run: Run, history: History) -> None:
        """Replace the file, unless it holds this epoch already."""
        if not self._team.leads or int(run.epoch) == self._saved_epoch:
            return
        began, contents = monotonic(), flatten(run)
        notes = self._fingerprint | vars(history)
        contents.arrays.update({NOTES + name: a for name, a in notes.items() if a is not None})
        try:
            write_atomically(self._path, encode(contents))
        except OSError as cause:
            error = SaveError(
                cause.errno,
                f"{cause.strerror}: could not save epoch {int(run.epoch)} to {self._path}. Any "
                "earlier checkpoint is whole, and this error's .run and .history hold the rest.",
            )
            error.run, error.history = run, history
            raise error from cause
        self._saved_epoch = int(run.epoch)
        self._wait(monotonic() - began)

    def _wait(self, cost: float) -> None:
        self._next_save = monotonic() + max(LEAST_SECONDS, PATIENCE * cost)

    def _open(self, epochs: int, stack: ExitStack) -> bytes | None:
        if self._folder.is_file():
            raise NotADirectoryError(f"checkpoint is the file {self._folder}, expected a folder")
        make_folder(self._folder)
        try:
            stack.enter_context(locked(self._folder))
        except BlockingIOError:
            raise CheckpointError(
                f"{self._folder} is in use by another fit; stop that one or use another folder"
            ) from None
        content = self._path.read_bytes() if self._path.exists() else None
        if content is None:
            self._require_sequel()
        else:
            self._require_same(_notes(decode(content, self._path)), epochs)
        remove_drafts(self._folder, FILE.format("*"))
        return content

    def _require_same(self, notes: dict[str, np.ndarray], epochs: int) -> None:
        if not notes.keys() >= {*self._fingerprint, "loss"}:
            raise CheckpointError(f"{self._path} was not written by fit; use another folder")
        if found := differences(notes, self._fingerprint, (self._start.params, self._data)):
            raise CheckpointError(
                f"{self._path} belongs to a different run, with another "
                f"{' and another '.join(WORDS.get(name, name) for name in found)}. "
                "Use another folder, or delete this one to start afresh."
            )
        if epochs < len(notes["loss"]):
            raise CheckpointError(
                f"epochs is {epochs}, but {self._path} already holds {len(notes['loss'])}; "
                "ask for at least as many, or use another folder"
            )

    def _require_sequel(self) -> None:
        """A new call may join a folder only by starting where an earlier call ended."""
        paths = sorted(self._folder.glob(FILE.format("*")), key=lambda p: -p.stat().st_mtime)
        start = digest(flatten(self._start).arrays)
        for path in paths:
            arrays = decode(path.read_bytes(), path).arrays
            if digest({n: a for n, a in arrays.items() if not n.startswith(NOTES)}) == start:
                return
        if paths:
            raise CheckpointError(
                f"{self._folder} belongs to a different run: this one starts at epoch "
                f"{int(self._start.epoch)}, and not from a run that is saved there. "
                "Use another folder, or delete this one to start afresh."
            )


def _notes(contents: Contents) -> dict[str, np.ndarray]:
    return {n.removeprefix(NOTES): a for n, a in contents.arrays.items() if n.startswith(NOTES)}
