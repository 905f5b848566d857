"""Batches are joined as the outputs need, and no larger than memory is known to allow."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.train import sizes
from jaxnet.train.data import mapped, source
from tests.train.problems import (
    KEY,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    X,
    Y,
    assert_close,
    assert_identical,
    line_run,
    random_params,
)

W = LINE_PARAMS["w"]


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "PIECE_BYTES", 64)
    monkeypatch.setattr(mapped, "WINDOW_BYTES", 64)

    def saved(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    return saved


@pytest.mark.parametrize("size", [1, 2, 11])
@pytest.mark.parametrize(
    "f",
    [
        lambda w, x: {"heads": jnp.stack([x @ w, 2 * x @ w]), "last": (x * x).T},
        lambda w, x: (x @ w).squeeze(),
    ],
    ids=["other axes", "squeezed"],
)
def test_outputs_are_joined_along_the_axis_of_their_examples(f, size, on_disk):
    for x in (X, on_disk(X)):
        assert_close(jn.predict(f, W, x, batch_size=size), f(W, X))


@pytest.mark.parametrize(
    "f", [lambda w, x: x @ x.T, lambda w, x: x.mean(0), lambda w, x: jnp.concatenate([x, x])]
)
def test_outputs_without_one_such_axis_are_refused(f):
    with pytest.raises(ValueError, match="expected one axis"):
        jn.predict(f, W, X, batch_size=3)
    assert_close(jn.predict(f, W, X), f(W, X))


@pytest.mark.parametrize("size", [1, 4])
def test_a_function_for_batches_of_one_size(size):
    def f(w, x):
        assert len(x) == size
        return x @ w

    assert_close(jn.predict(f, W, X[:8], batch_size=size), X[:8] @ W)


def test_a_mask_is_sliced_with_its_examples(on_disk):
    net, x, mask = jn.LastPosition(), X[..., None], np.arange(3) <= np.arange(len(X))[:, None] % 3
    last, mode = x[np.arange(len(X)), np.arange(len(X)) % 3], jn.Mode(mask=mask.tolist())
    objective, loss = jn.Objective(net, LINE.loss), ((last - Y) ** 2).mean()
    for data in (x, on_disk(x)):
        assert_close(jn.predict(net, {}, data, batch_size=4, mode=mode), last)
        assert_close(jn.evaluate(objective, {}, (data, Y), batch_size=4, mode=mode), loss)
    halves = [(x[:10], Y[:10]), (x[10:], Y[10:])]
    assert_close(jn.evaluate(objective, {}, lambda epoch: halves, mode=mode), loss)
    with pytest.raises(ValueError, match=r"mode\.mask has shape \(4, 3\)"):
        jn.predict(net, {}, x[:8], batch_size=4, mode=jn.Mode(mask=mask[:4]))


@pytest.mark.parametrize(("room", "size"), [(1, 5), (5 * 64 * 4 * 2, 10), (2**24, 23)])
def test_validation_grows_beyond_the_training_batch_only_while_it_is_small(room, size, monkeypatch):
    monkeypatch.setattr(sizes, "ROOMY_BYTES", room)
    net, seen = jn.chain(jn.Dense(64), jn.Dense(1)), set()
    descent = jn.Descent(jn.Objective(net, LINE.loss), LINE_DESCENT.optimizer, batch_size=5)
    run = descent.init(random_params(net, X), KEY)
    metrics = {"error": lambda y, target: seen.add(len(y)) or y - target}
    jn.fit(descent, run, (X[:5], Y[:5]), epochs=1, validation=(X, Y), metrics=metrics)
    assert max(seen) == size


def test_a_file_in_fortran_order_is_read_a_window_at_a_time(on_disk, monkeypatch, tmp_path):
    by_columns, spans, release = on_disk(np.asfortranarray(X)), [], mapped.release

    def note(view):
        if view.filename == by_columns.filename and not view.flags.owndata:
            spans.append(view.size)
        release(view)

    def results(x, folder):
        trained = jn.fit(LINE_DESCENT, line_run(), (x, Y), epochs=3, checkpoint=tmp_path / folder)
        return trained, jn.predict(LINE.net, LINE_PARAMS, x, batch_size=4)

    expected = results(on_disk(X), "rows")
    assert_identical(results(by_columns, "columns"), expected)
    monkeypatch.setattr(mapped, "release", note)
    assert_identical(mapped.readable(by_columns[2:9]), X[2:9])
    assert spans == [7, 7, 7]  # a column's pages are given back before the next is touched
    assert mapped.by_rows(by_columns).flags.c_contiguous
