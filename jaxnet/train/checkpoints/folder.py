"""The folder in which `fit` keeps a run.

Each call of `fit` has a file of its own, named after the epoch that it starts from. So a script
with several calls finds, when it runs again, the result of each.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from time import monotonic

import numpy as np

from jaxnet.core.columns import require_columns
from jaxnet.train.checkpoints.disk import locked, make_folder, remove_drafts, write_atomically
from jaxnet.train.checkpoints.file_format import (
    VERSIONS,
    Contents,
    decode,
    digest,
    encode,
    require_storable,
)
from jaxnet.train.checkpoints.identity import Identity
from jaxnet.train.checkpoints.replay import changed_epoch, trains_the_same
from jaxnet.train.checkpoints.storage import (
    NOTES,
    as_text,
    columns_note,
    flatten,
    stored_columns,
    unflatten,
)
from jaxnet.train.data.stream import Stream
from jaxnet.train.devices.processes import Processes
from jaxnet.train.errors import CheckpointError, SaveError
from jaxnet.train.run import History, Progress, Run
from jaxnet.train.trainer import Trainer

FILE = "from-epoch-{}.safetensors"

LEAST_SECONDS = 1.0
"""The shortest time between saves."""

PATIENCE = 50
"""Training goes on for this many times as long as the last save took, so saving costs 2%."""

BYTES_PER_SECOND = 2e8
"""A guess at the speed of the first save."""

REQUIRED = {"loss", "start", "start_floats", "data", "validation", "batch_size", "l2"}
"""The notes that `fit` has written in every version."""

SEED_BY_EPOCH = "A stream must give the same ones for the same epoch: seed its shuffle by the epoch"

ADVICE = (
    "Use another folder, or delete this one to start afresh. To go on from the saved run "
    "regardless, read it with jaxnet.load and pass it to fit with a new folder."
)


class Checkpoint:
    """The file of one call of `fit`. Only the leading process touches the disk."""

    def __init__(
        self,
        folder: Path,
        processes: Processes,
        start: Run,
        identity: Identity,
        streams: Sequence[Stream],
    ) -> None:
        self._folder, self._processes, self._start = folder, processes, start
        self._identity, self._streams = identity, streams
        self._path, self._saved_epochs = folder / FILE.format(int(start.epoch)), 0
        require_storable(contents := flatten(start))
        self._began: list[int] | None = None  # an earlier version, and the epochs that it trained
        self._wait(sum(a.nbytes for a in contents.arrays.values()) / BYTES_PER_SECOND)
        for stream in streams:
            stream.digests = {}

    def resume(
        self, epochs: int, stack: ExitStack, train: Callable[[int, Run], Trainer], is_steered: bool
    ) -> Progress | None:
        """Lock the folder until `stack` closes, and return what it holds of this call.

        `train(version, run)` starts the call again as a version of the file had it, which may be
        needed to recognise it. If `on_epoch` may have set rates, so that it `is_steered`, only the
        first epoch can be trained again.
        """
        content = self._processes.by_leader(lambda: self._open(stack))
        if content is None:
            self._require_repeatable_streams(epochs)
        saved = (
            self._recognised(decode(content, self._path), epochs, train, is_steered)
            if content
            else None
        )
        self._processes.by_leader(lambda: remove_drafts(self._folder, FILE.format("*")))
        self._saved_epochs = len(saved.history.loss) if saved else 0
        return saved

    def is_due(self) -> bool:
        """Whether enough time has passed to pay for a save."""
        return monotonic() >= self._next_save

    def save(self, progress: Progress) -> None:
        """Replace the file, unless it holds this epoch already."""
        run, history = progress.run, progress.history
        if not self._processes.leads or len(history.loss) == self._saved_epochs:
            return
        began = monotonic()
        try:
            write_atomically(self._path, encode(self._contents(progress)))
        except OSError as cause:
            error = SaveError(
                cause.errno,
                f"{cause.strerror}: could not save epoch {int(run.epoch)} to {self._path}. Any "
                "earlier checkpoint is whole, and this error's .run, .history and .best hold the "
                "rest.",
            )
            error.run, error.history, error.best = run, history, progress.best
            raise error from cause
        self._saved_epochs = len(history.loss)
        self._wait(monotonic() - began)

    def _wait(self, cost: float) -> None:
        self._next_save = monotonic() + max(LEAST_SECONDS, PATIENCE * cost)

    def _contents(self, progress: Progress) -> Contents:
        """The run that `fit` would return, which is what `load` finds, and notes on the rest."""
        history, result = progress.history, flatten(progress.result)
        latest = flatten({"latest": progress.best and progress.run})
        notes = self._identity.notes | latest.arrays | {"loss": history.loss}
        if history.validation_loss is not None:
            notes["validation_loss"] = history.validation_loss
        notes["metrics"] = np.array(list(history.metrics.values())).reshape(-1, len(history.loss))
        notes["metric_columns"] = as_text(list(history.metrics))
        notes["began"] = as_text(self._began)
        notes["by_shape"] = as_text(self._identity.by_shape(self._streams))
        for stream in self._streams:
            read = [(stream.digests or {})[epoch] for epoch in self._epochs(history)]
            notes[f"{stream.name}_batches"] = np.frombuffer(b"".join(read), np.uint8).reshape(
                -1, 32
            )
        return Contents(
            result.arrays
            | columns_note(progress.result)
            | {NOTES + name: array for name, array in notes.items()},
            result.keys | {NOTES + name: generator for name, generator in latest.keys.items()},
            VERSIONS[-1],
        )

    def _recognised(
        self,
        contents: Contents,
        epochs: int,
        train: Callable[[int, Run], Trainer],
        is_steered: bool,
    ) -> Progress:
        notes, identity = _under(NOTES, contents).arrays, self._identity
        if not notes.keys() >= REQUIRED:
            raise CheckpointError(f"{self._path} was not written by fit; use another folder")
        found, program = identity.other_facts(notes), identity.other_program(notes)
        if found:
            found += _other_dtype(contents, flatten(self._start))
        if found or (program and identity.is_comparable(notes)):
            raise self._other_run(f"with another {' and another '.join(found or [str(program)])}")
        if epochs < len(notes["loss"]):
            raise CheckpointError(
                f"epochs is {epochs}, but {self._path} already holds {len(notes['loss'])}; "
                "ask for at least as many, or use another folder"
            )
        for known in stored_columns(contents):
            columns = require_columns(f"the data for {self._path}", self._start.columns, known)
            self._start = replace(self._start, columns=columns)
        saved = self._progress(contents)
        for stream in self._streams:
            rows = map(bytes, notes[f"{stream.name}_batches"])
            digests = dict(zip(self._epochs(saved.history), rows, strict=True))
            if (epoch := changed_epoch(stream, digests, self._processes)) is not None:
                raise self._other_run(
                    f"in which {stream.name}({epoch}) gave other batches. {SEED_BY_EPOCH}"
                )
            stream.digests = digests
        then = json.loads(notes["by_shape"].tobytes()) if "by_shape" in notes else {}
        now = identity.by_shape(self._streams)
        reshaped = [name for name in sorted(now.keys() & then.keys()) if now[name] != then[name]]
        if reshaped and identity.is_comparable(notes):
            raise self._other_run(f"with another computation on batches of {reshaped[0]}")
        identity.keep(then if identity.is_comparable(notes) else {})
        in_doubt = program or reshaped or not identity.complete
        self._began = json.loads(notes["began"].tobytes()) if "began" in notes else None
        if contents.version < VERSIONS[-1]:
            self._began = self._began or [contents.version, len(saved.history.loss)]
        version, held = self._began or (contents.version, len(saved.history.loss))
        if in_doubt and not trains_the_same(
            partial(train, version), self._start, saved, 1 if is_steered else held, self._processes
        ):
            raise self._other_run(
                "with another network, loss, optimiser or schedule: trained again, its first "
                "epochs give other results"
            )
        return saved

    def _progress(self, contents: Contents) -> Progress:
        notes, latest = _under(NOTES, contents).arrays, _under(f"{NOTES}latest/", contents)
        names = json.loads(notes["metric_columns"].tobytes()) if contents.version > 1 else []
        metrics = dict(zip(names, notes.get("metrics", ()), strict=True))
        history = History(notes["loss"], notes.get("validation_loss"), metrics)
        result = unflatten(contents, self._start, self._path)
        if not latest.arrays:
            return Progress(result, history)
        return Progress(unflatten(latest, self._start, self._path), history, best=result)

    def _epochs(self, history: History) -> range:
        return range(int(self._start.epoch), int(self._start.epoch) + len(history.loss))

    def _other_run(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self._path} belongs to a different run, {how}. {ADVICE}")

    def _open(self, stack: ExitStack) -> bytes | None:
        if self._folder.is_file():
            raise NotADirectoryError(f"checkpoint is the file {self._folder}, expected a folder")
        make_folder(self._folder)
        try:
            stack.enter_context(locked(self._folder))
        except BlockingIOError:
            raise CheckpointError(
                f"{self._folder} is in use by another fit; stop that one or use another folder"
            ) from None
        if self._path.exists():
            return self._path.read_bytes() or b"\0"  # an empty file is a damaged one
        self._require_sequel()
        return None

    def _require_repeatable_streams(self, epochs: int) -> None:
        first = int(self._start.epoch)
        for stream, epoch in product(self._streams, range(first, first + min(epochs, 2))):
            if not self._processes.least(stream.repeats(epoch)):
                raise CheckpointError(
                    f"{stream.name}({epoch}) gives other batches each time, so a checkpoint could "
                    f"never be resumed. {SEED_BY_EPOCH}, as in lambda epoch: DataLoader(…, "
                    "generator=torch.Generator().manual_seed(epoch))"
                )

    def _require_sequel(self) -> None:
        """A new call may join a folder only by starting where an earlier call ended.

        It may bring another optimiser, or one whose rate was set by hand.
        """

        def position(arrays: dict[str, np.ndarray]) -> bytes:
            return digest(
                {n: a for n, a in arrays.items() if not n.startswith((NOTES, "opt_state/"))}
            )

        paths = sorted(self._folder.glob(FILE.format("*")), key=lambda p: -p.stat().st_mtime)
        start = position(flatten(self._start).arrays)
        for path in paths:
            if position(decode(path.read_bytes(), path).arrays) == start:
                return
        if paths:
            raise CheckpointError(
                f"{self._folder} belongs to a different run: this one starts at epoch "
                f"{int(self._start.epoch)}, and not from a run that is saved there. {ADVICE}"
            )


def _other_dtype(saved: Contents, start: Contents) -> list[str]:
    """The first leaf whose dtype differs, as it does where parameters used to be half precision."""
    pairs = (
        (name, saved.arrays.get(name, now).dtype, now.dtype) for name, now in start.arrays.items()
    )
    return [
        f"dtype ({name} is {then} there, and {now} here)"
        for name, then, now in pairs
        if then != now
    ][:1]


def _under(prefix: str, contents: Contents) -> Contents:
    """The part of a file whose names start with `prefix`, by the rest of their names."""
    return Contents(
        {n.removeprefix(prefix): a for n, a in contents.arrays.items() if n.startswith(prefix)},
        {n.removeprefix(prefix): g for n, g in contents.keys.items() if n.startswith(prefix)},
    )
