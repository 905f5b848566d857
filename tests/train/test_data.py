"""Data in files, in streams, and in the forms in which people hold it."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.train.checkpoints import replay
from jaxnet.train.data import arrays, mapped, source, stream
from tests.train.problems import (
    KEY,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    ROOT,
    SGD,
    X,
    Y,
    assert_close,
    assert_identical,
    compilations,
    line_run,
    line_step,
    spy,
)


def train(data, epochs=2, run=None, **options):
    return jn.fit(LINE_DESCENT, run or line_run(), data, epochs=epochs, **options)


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """Maps an array from a file. Pieces and windows shrink, so that 23 examples need several."""
    monkeypatch.setattr(source, "PIECE_BYTES", 130)
    monkeypatch.setattr(mapped, "WINDOW_BYTES", 50)
    monkeypatch.setattr(mapped, "LONG_ROW_BYTES", 12)

    def make(array, mode="r"):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode=mode)

    return make


@pytest.mark.parametrize(
    "view",
    [
        lambda make: make(X),
        lambda make: make(X.astype(float)),
        lambda make: make(np.asfortranarray(X)),
        lambda make: np.asarray(make(np.tile(X, 2)[::-1]))[::-1, 3:],
    ],
)
def test_a_mapped_array_is_trained_on_example_by_example(view, on_disk):
    data = view(on_disk), on_disk(Y)
    assert not arrays.Arrays("data", data).fits
    descent = jn.Descent(spy, SGD, batch_size=5)
    run = descent.init(LINE_PARAMS, KEY, state=(0, np.zeros(23, int), np.zeros(23, int)))
    run, history = jn.fit(
        descent, run, (*data, np.arange(23)), epochs=1, validation=(*data, np.arange(23))
    )
    params, (steps, when, uses) = LINE_PARAMS, jax.device_get(run.state)
    assert (np.bincount(when).tolist(), set(uses)) == ([5, 5, 5, 5, 3], {1})
    for step in range(steps):
        params, _ = line_step(params, X[when == step], Y[when == step], 0.1)
    assert_close((run.params, history.validation_loss[0]), (params, line_step(params, X, Y, 0)[1]))
    assert_close(jn.predict(LINE.net, LINE_PARAMS, data[0], batch_size=5), X.sum(1)[:, None] / 4)


@pytest.mark.parametrize("replaced", [False, True])
def test_rows_come_from_the_mapped_file_even_if_its_name_has_passed_on(replaced, tmp_path):
    values = np.arange(3000 * 130, dtype=np.float32).reshape(3000, 130)
    (path := tmp_path / "a b.bin").write_bytes(bytes(5000) + values.tobytes())
    x = np.memmap(path, np.float32, "r", 5000, values.shape)[7:]
    if replaced:
        path.unlink()
        path.write_bytes(bytes(5000 + values.nbytes))
    rows = np.random.RandomState(0).permutation(np.r_[0:2500, 2600:2993:3])
    with mapped.row_reader(x) as read:
        read(rows, out := np.empty((len(rows), 130), np.float32))
    assert (out == values[7 + rows]).all()


def test_changes_to_a_private_mapping_are_kept(on_disk):
    x = on_disk(0 * X, "c")
    x[:] = X
    assert_identical(train((x, Y)), train((on_disk(X), Y)))


def test_a_mapped_run_resumes_and_refuses_a_changed_file(on_disk, tmp_path):
    x, folder = on_disk(X, "r+"), tmp_path / "run"
    train((x, Y), 1, checkpoint=folder)
    assert_identical(train((x, Y), 3, checkpoint=folder), train((x, Y), 3))
    with pytest.raises(jn.CheckpointError, match="another order"):
        train((X, Y), 3, checkpoint=folder)
    x[22, 2] += 1
    with pytest.raises(jn.CheckpointError, match="another data"):
        train((x, Y), 3, checkpoint=folder)


def test_a_bad_value_in_a_file_is_named(on_disk):
    spoilt = np.where(np.arange(23)[:, None] == 17, np.nan, X)
    with pytest.raises(ValueError, match=r"data\[0\] holds NaN at index \(17, 0\)"):
        train((on_disk(spoilt), Y))
    with pytest.raises(ValueError, match=r"targets hold NaN at index \(17, 0\)"):
        train((on_disk(X), spoilt[:, :1]))


BOUNDED = """
import re, sys, jax, numpy as np, optax, jaxnet as jn
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
x = np.load(sys.argv[1], mmap_mode="r")
objective = jn.Objective(jn.Dense(1), jn.MeanSquaredError())
descent = jn.Descent(objective, optax.sgd(1e-4), batch_size=64)
run = descent.init(descent.objective.net.init(jax.random.key(0), x[:1]), jax.random.key(1))
for rows in (25_600, len(x)):
    before, data = peak(), (x[:rows], np.ones(rows))
    jn.fit(descent, run, data, epochs=2, validation=data, checkpoint=f"{sys.argv[1]}.{rows}")
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_of_400_megabytes_costs_little_more_memory_than_one_of_80(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((128_000, 784), np.float32))
    command = [sys.executable, "-c", BOUNDED, tmp_path / "x.npy"]
    print(more := float(subprocess.check_output(command, cwd=ROOT)))
    assert more < 80


def batches(epoch):
    order = np.random.RandomState(epoch).permutation(23)
    for rows in np.split(order, [5, 10, 15, 20]):
        yield X[rows], Y[rows]


def test_a_stream_equals_a_numpy_loop_and_is_asked_once_for_each_epoch():
    asked, params, losses = [], LINE_PARAMS, np.zeros(3)
    for epoch in range(3):
        for x, y in batches(epoch):
            params, loss = line_step(params, x, y, 0.1)
            losses[epoch] += loss * len(x) / 23
    run, early = train(lambda epoch: asked.append(epoch) or batches(epoch))
    run, late = train(
        lambda epoch: asked.append(epoch) or batches(epoch), 1, run, validation=batches
    )
    assert (asked, run.epoch, run.step) == ([0, 1, 2], 3, 15)
    assert_close((run.params, np.r_[early.loss, late.loss]), (params, losses))
    held = [late.validation_loss[0], jn.evaluate(LINE, run, batches)]
    assert_close(held, [line_step(params, X, Y, 0)[1]] * 2)


def test_a_slow_loader_that_reuses_its_memory_changes_no_bit(monkeypatch):
    def reusing(epoch):
        room = np.empty_like(X)
        for x, y in batches(epoch):
            room[: len(x)] = x
            yield [room[: len(x)], y]

    expected = train(batches)
    monkeypatch.setattr(stream, "READING_SECONDS", -1)
    with compilations() as compiled:
        assert_identical(train(reusing), expected)
    assert not compiled


def test_a_streamed_run_resumes_to_the_same_bits(tmp_path):
    train(batches, 2, validation=batches, checkpoint=tmp_path)
    resumed = train(batches, 4, validation=batches, checkpoint=tmp_path)
    assert_identical(resumed, train(batches, 4, validation=batches))


@pytest.mark.parametrize(("changed", "seconds"), [(0, 0), (1, 99), (2, 0)])
def test_a_stream_that_changed_is_refused(changed, seconds, tmp_path, monkeypatch):
    def other(epoch):
        return [(x, y + (epoch == changed and len(x) == 3)) for x, y in batches(epoch)]

    monkeypatch.setattr(replay, "REREADING_SECONDS", seconds)
    train(batches, 3, checkpoint=tmp_path)
    with pytest.raises(jn.CheckpointError, match=rf"data\({changed}\) gave other batches"):
        train(other, 4, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (batches(0), r"is a generator, expected .* batches\(epoch\)"),
        (lambda epoch, once=batches(0): once, r"data\(1\) gave no batches"),  # noqa: B008
        (lambda epoch: None, "gave a NoneType"),
        (lambda epoch: (X, Y), "pair"),
        (lambda epoch: [(X, Y), (X, Y), (X, Y * np.nan)], r"batch 2 of data\(0\): .* NaN"),
        (lambda epoch: [(X, Y), (X, Y[1:])], "same length"),
    ],
)
def test_a_bad_stream_is_named(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(data)


NORMED = jn.Objective(jn.chain(jn.BatchNorm(), jn.Dense(1)), LINE.loss)


def normed(data, batch_size):
    descent = jn.Descent(NORMED, SGD, batch_size=batch_size)
    params = {"batch_norm_0": {"scale": np.ones(3), "bias": np.zeros(3)}, "dense_0": LINE_PARAMS}
    return jn.fit(descent, descent.init(params, KEY), data, epochs=1)


def test_batch_norm_is_refused_on_single_values():
    for data, size in (((X, Y), 1), ((X[:1], Y[:1]), 5), (lambda epoch: [(X[:1], Y[:1])], 5)):
        with pytest.raises(ValueError, match="batch_norm_0"):
            normed(data, size)


def test_batch_norm_is_refused_on_a_stream_that_dwindles_to_single_values():
    with pytest.raises(ValueError, match="batch_norm_0"):
        normed(lambda epoch: [(X[:n], Y[:n]) for n in (2, 1, 1)], None)


@pytest.mark.ci
def test_a_last_batch_of_one_joins_the_one_before(on_disk):
    whole = normed((X, Y), None)
    assert_close(normed((X, Y), 22), whole)
    assert_close(normed(lambda epoch: [(X[:22], Y[:22]), (X[22:], Y[22:])], None), whole)
    assert normed((on_disk(X), Y), 11)[0].step == 2


class Tensor:
    """All that jaxnet may ask of a stranger's array."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def as_pandas(array):
    pandas = pytest.importorskip("pandas")
    return (
        pandas.DataFrame(array).astype({0: "Float64"}) if array.ndim > 1 else pandas.Series(array)
    )


@pytest.mark.parametrize(
    "convert",
    [Tensor, np.ndarray.tolist, as_pandas, lambda a: pytest.importorskip("torch").tensor(a)],
)
def test_data_as_people_hold_it_gives_the_result_of_arrays(convert):
    def results(x, y):
        found = (
            train((x, y), validation=[x, y]),
            train(lambda epoch: [(x, y)]),
            LINE_DESCENT.step(line_run(), (x, y)),
            jn.evaluate(LINE, LINE_PARAMS, (x, y)),
            jn.predict(LINE.net, LINE_PARAMS, x),
        )
        return jax.tree.leaves(found)  # a run also has the names of a frame's columns

    assert_identical(results(convert(X), convert(Y[:, 0])), results(X, Y[:, 0]))


def test_text_and_gaps_in_a_frame_are_refused_by_name():
    frame = pytest.importorskip("pandas").DataFrame({"age": X[:, 0], "smoker": X[:, 1] > 0})
    for column in ("1.5", frame["smoker"].astype("boolean").shift(1), np.datetime64("2020-01-01")):
        with pytest.raises((TypeError, ValueError), match=r"column 'town' of data\[0\] holds"):
            train((frame.assign(town=column), Y))
    with pytest.raises(TypeError, match=r"column 'kind' of data\[1\] holds 'cat'"):
        train((X, frame.assign(kind="cat")["kind"]))


@pytest.mark.parametrize("bad", [np.inf, 1e300])
@pytest.mark.filterwarnings("ignore:overflow")
def test_an_infinity_does_not_hide_behind_tanh(bad):
    objective = jn.Objective(jn.chain(jn.Dense(1), jn.Tanh()), LINE.loss)
    descent, x = jn.Descent(objective, SGD, batch_size=None), X.astype(float)
    run, x[4, 1] = descent.init({"dense_0": LINE_PARAMS}, KEY), bad
    for call in (
        lambda: jn.predict(objective.net, run, x),
        lambda: jn.predict(lambda params, x: jax.numpy.tanh(x), run, x),
        lambda: jn.evaluate(objective, run, (x, Y)),
        lambda: jn.fit(descent, run, (X, Y), epochs=1, validation=(x, Y)),
        lambda: jn.fit(descent, run, (X, Y), epochs=1, validation=lambda epoch: [(x, Y)]),
    ):
        with pytest.raises(ValueError, match=r"holds inf at index \(4, 1\)"):
            call()
