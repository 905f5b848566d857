import errno
import itertools
import os
import pickle
import random
import signal
import stat
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.train import trainer
from jaxnet.train.checkpoints import folder as checkpoint
from tests.train.problems import (
    IMAGES,
    KEY,
    LABELS,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    ROOT,
    X,
    Y,
    assert_identical,
    before_each_stretch,
    cnn,
    files_limited_to,
    line_run,
)

FIRST = "from-epoch-0.safetensors"


def train(folder, epochs, descent=LINE_DESCENT, run=None, data=(X, Y), **options):
    return jn.fit(descent, run or line_run(), data, epochs=epochs, checkpoint=folder, **options)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def trained(monkeypatch):
    """The number of epochs in each stretch that is trained."""
    calls = []
    before_each_stretch(monkeypatch, lambda finished, epochs: calls.append(epochs))
    return calls


def test_more_epochs_carry_on_and_the_same_number_trains_nothing(tmp_path, trained):
    folder, validation = tmp_path / "runs" / "one", (X[:7], Y[:7])
    train(str(folder), 3, validation=validation)
    results = [train(folder, 8, validation=validation) for _ in range(2)]
    assert sum(trained) == 8
    assert_identical(results, [train(None, 8, validation=validation)] * 2)
    assert_identical(jn.load(folder / FIRST, line_run()), results[0][0])


def test_a_script_with_two_calls_may_be_run_again(tmp_path, trained):
    slower = jn.Descent(LINE, optax.sgd(0.01), batch_size=None)

    def script(folder, second):
        run, history = train(folder, 5)
        return run, history, train(folder, second, slower, run)

    script(tmp_path, 2)
    results = [script(tmp_path, 5) for _ in range(2)]
    assert sum(trained) == 10
    assert_identical(results, [script(None, 5)] * 2)
    assert set(files(tmp_path)) == {FIRST, "from-epoch-5.safetensors"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 2}, "epochs is 2, but .* already holds 3"),
        ({"epochs": 0}, "epochs is 0"),
        ({"data": (X, np.where(Y.max() == Y, 0, Y))}, r"another data\."),
        ({"data": (X[::-1], Y[::-1])}, r"another data\."),
        ({"validation": (X, Y)}, r"another validation data\."),
        ({"run": lambda: replace(line_run(), key=jax.random.key(1))}, "another start"),
        ({"run": lambda: LINE_DESCENT.init(LINE_PARAMS | {"b": Y[0]}, KEY)}, "another start"),
        ({"run": lambda: train(None, 4)[0]}, "starts at epoch 4"),
        ({"descent": replace(LINE_DESCENT, batch_size=6)}, r"another batch size\."),
        ({"descent": replace(LINE_DESCENT, objective=replace(LINE, l2=1e-9))}, r"another l2\."),
        ({"descent": replace(LINE_DESCENT, optimizer=optax.sgd(0.11))}, "another optimiser"),
    ],
)
def test_another_run_is_neither_resumed_nor_overwritten(changes, message, tmp_path):
    train(tmp_path, 3)
    before = files(tmp_path)
    changes = {name: value() if callable(value) else value for name, value in changes.items()}
    with pytest.raises(jn.CheckpointError, match=message):
        train(tmp_path, **{"epochs": 5} | changes)
    assert files(tmp_path) == before


def test_a_damaged_or_foreign_file_is_left_alone(tmp_path):
    train(tmp_path, 1)
    (tmp_path / FIRST).write_bytes(files(tmp_path)[FIRST][:-1])
    with pytest.raises(jn.CheckpointError, match="truncated"):
        train(tmp_path, 2)
    jn.save(tmp_path / FIRST, line_run())
    with pytest.raises(jn.CheckpointError, match="not written by fit"):
        train(tmp_path, 2)
    with pytest.raises(NotADirectoryError, match="expected a folder"):
        train(tmp_path / FIRST, 2)
    assert_identical(jn.load(tmp_path / FIRST, line_run()), line_run())


def test_a_folder_serves_one_fit_at_a_time(tmp_path, monkeypatch):
    def with_a_rival(*_):
        with pytest.raises(jn.CheckpointError, match="in use"):
            train(tmp_path, 1)
        monkeypatch.undo()

    before_each_stretch(monkeypatch, with_a_rival)
    train(tmp_path, 1)
    assert train(tmp_path, 2)[0].epoch == 2


@pytest.mark.parametrize("refusal", [errno.EINVAL, errno.ENOTSUP, errno.ENOLCK, errno.EBADF])
def test_a_share_that_neither_syncs_folders_nor_locks_still_keeps_a_run(
    refusal, tmp_path, monkeypatch
):
    def refuse(descriptor, *_):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr("os.fsync", refuse)
    monkeypatch.setattr("fcntl.flock", refuse)
    train(tmp_path / "new", 1)
    assert_identical(train(tmp_path / "new", 2), train(None, 2))


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused_and_makes_no_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: train(url, 1), lambda: jn.save(url, X), lambda: jn.load(url, X)):
        with pytest.raises(ValueError, match="is the URL"):
            call()
    assert not list(tmp_path.iterdir())


def test_a_dtype_that_cannot_be_stored_is_refused_before_training(tmp_path, trained):
    run = replace(line_run(), state={"scale": np.ones(1, jax.numpy.float8_e4m3fn)})
    descent = replace(LINE_DESCENT, objective=jax.value_and_grad(LINE))
    with pytest.raises(TypeError, match="state/scale has dtype float8_e4m3fn"):
        train(tmp_path, 3, descent, run)
    assert not trained


def test_only_drafts_are_tidied_away(tmp_path):
    for name in (f".{FIRST}.0a1b2c3d.tmp", "notes.tmp"):
        (tmp_path / name).write_text("half")
    train(tmp_path, 1)
    assert set(files(tmp_path)) == {FIRST, "notes.tmp"}


def test_a_full_disk_loses_neither_the_checkpoint_nor_the_run(tmp_path):
    train(tmp_path, 3)
    before, expected = files(tmp_path), train(None, 5)
    with files_limited_to(1000), pytest.raises(jn.SaveError, match="epoch") as caught:
        train(tmp_path, 5)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.errno == errno.EFBIG
    assert files(tmp_path) == before
    assert_identical((error.run, error.history), train(None, int(error.run.epoch)))
    assert_identical(train(tmp_path, 5), expected)


def test_nor_the_best_run_under_early_stopping(tmp_path):
    options = {"epochs": 9, "validation": (X, -Y), "stop": jn.EarlyStopping(3)}
    with files_limited_to(1000), pytest.raises(jn.SaveError) as caught:
        jn.fit(LINE_DESCENT, line_run(), (X, Y), checkpoint=tmp_path, **options)
    assert_identical(caught.value.best, jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=1)[0])


def test_a_diverged_run_diverges_again_at_the_same_place(tmp_path):
    descent, errors = jn.Descent(LINE, optax.sgd(100.0), batch_size=None), []
    for _ in range(2):
        with pytest.raises(jn.DivergenceError) as caught:
            train(tmp_path, 100, descent)
        errors.append((caught.value.run, caught.value.history))
    assert_identical(*errors)
    assert_identical(jn.load(tmp_path / FIRST, line_run()), errors[0][0])


@pytest.mark.parametrize(("epoch_seconds", "save_seconds"), [(0.25, 0.001), (0.25, 1), (60, 1)])
def test_saves_are_spaced_by_their_cost(epoch_seconds, save_seconds, tmp_path, monkeypatch):
    """On a clock that only training and saving move."""
    clock, saves = [0], []

    def tick(*_):
        clock[0] += epoch_seconds

    def write(path, content):
        clock[0] += save_seconds
        saves.append(clock[0])

    monkeypatch.setattr(trainer, "STRETCH_SECONDS", 0)
    before_each_stretch(monkeypatch, tick)
    monkeypatch.setattr(checkpoint, "write_atomically", write)
    monkeypatch.setattr(checkpoint, "monotonic", lambda: clock[0])
    train(tmp_path, 500)
    assert len(saves) * save_seconds < 0.05 * 500 * epoch_seconds
    assert max(np.diff([0, *saves])) <= max(1, 60 * save_seconds) + epoch_seconds + save_seconds
    assert saves[-1] == clock[0]


SCRIPT = """
import sys, jax, jaxnet as jn
from jaxnet.train import trainer
from jaxnet.train.checkpoints import folder as checkpoint
from tests.train.problems import IMAGES, LABELS, cnn

folder, cache, epochs = sys.argv[1:]
jax.config.update("jax_compilation_cache_dir", cache)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
checkpoint.LEAST_SECONDS = checkpoint.PATIENCE = trainer.STRETCH_SECONDS = 0  # mostly saving
jn.fit(*cnn(), (IMAGES, LABELS), epochs=int(epochs), checkpoint=folder)
"""


@pytest.mark.parametrize(
    "kills", [pytest.param(2, marks=pytest.mark.ci), pytest.param(50, marks=pytest.mark.slow)]
)
def test_sigkill_at_random_moments_changes_no_bit(kills, tmp_path):
    folder, (descent, start), dice = tmp_path / "run", cnn(), random.Random(kills)
    command = [sys.executable, "-c", SCRIPT, folder, tmp_path / "compiled"]

    def saved():
        return int(jn.load(folder / FIRST, start).epoch) if (folder / FIRST).exists() else 0

    epochs = [0]
    for _ in range(kills):
        with subprocess.Popen([*command, str(10**9)], cwd=ROOT) as script:
            try:
                while script.poll() is None and (seen := saved()) == epochs[-1]:
                    time.sleep(0.05)
                time.sleep(dice.uniform(0, 0.1))
            finally:
                script.kill()
        assert script.returncode == -signal.SIGKILL
        epochs.append(saved())
        assert epochs[-1] >= seen
    assert all(a < b for a, b in itertools.pairwise(epochs))
    resumed = train(folder, epochs[-1] + 5, descent, start, (IMAGES, LABELS))
    assert_identical(resumed, train(None, epochs[-1] + 5, descent, start, (IMAGES, LABELS)))
    assert set(files(folder)) == {FIRST}
