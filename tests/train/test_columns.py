"""A run remembers the columns of its data frames."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxnet as jn
from tests.train.problems import LINE, LINE_DESCENT, SGD, X, Y, assert_close, line_run

FRAME = pd.DataFrame(X, columns=["age", "mass", "dose"])
TURNED = FRAME[["dose", "age", "mass"]]


def train(data, run=None, **options):
    return jn.fit(LINE_DESCENT, run or line_run(), data, epochs=1, **options)[0]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (TURNED, "another order"),
        (FRAME.rename(columns={"mass": "m\x1b"}), r"\['m\\x1b'\] new and \['mass'\] missing"),
        (FRAME.set_axis(list("xyz"), axis=1), "missing"),
    ],
)
def test_other_columns_are_refused_wherever_they_come(other, cause):
    run = train((FRAME, Y))
    for call in (
        lambda: jn.predict(LINE.net, run, other),
        lambda: jn.predict(lambda params, x: x @ params["w"], run, other),
        lambda: jn.evaluate(LINE, run, (other, Y)),
        lambda: jn.evaluate(LINE, run.params, lambda epoch: [(FRAME, Y), (other, Y)]),
        lambda: train((other, Y), run),
        lambda: train((FRAME, Y), validation=(other, Y)),
        lambda: train(lambda epoch: [(FRAME, Y)], validation=lambda epoch: [(other, Y)]),
        lambda: train(lambda epoch: [((other if epoch else FRAME), Y)], run),
        lambda: LINE_DESCENT.step(run, (other, Y)),
        lambda: jn.predict(LINE.net, LINE_DESCENT.epoch(line_run(), (FRAME, Y))[0], other),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def test_the_same_columns_arrays_and_mere_numbers_pass():
    run = train((FRAME, Y))
    for x in (FRAME.copy(), X, pd.DataFrame(X)):
        assert_close(jn.predict(LINE.net, run, x), X @ run.params["w"] + run.params["b"])
    with pytest.raises(ValueError, match="another order"):
        jn.predict(LINE.net, train((pd.DataFrame(X), Y)), pd.DataFrame(X)[[2, 1, 0]])
    jax.lax.scan(lambda run, _: LINE_DESCENT.epoch(run, (FRAME, Y)), line_run(), length=1)


def test_the_names_survive_storage(tmp_path):
    run = train((FRAME, Y), checkpoint=tmp_path)
    jn.save(tmp_path / "both", {"new": line_run(), "old": run})
    for stored in (
        jn.load(tmp_path / "from-epoch-0.safetensors", line_run()),
        jn.load(tmp_path / "both", {"new": line_run(), "old": line_run()})["old"],
        pickle.loads(pickle.dumps(jax.device_put(run))),
    ):
        with pytest.raises(ValueError, match="another order"):
            jn.predict(LINE.net, stored, TURNED)


def test_repeated_names_keep_their_places():
    frame = FRAME.assign(dose=X[:, 2] > 0).set_axis(["a", "a", "b"], axis=1)
    assert_close(jn.predict(jn.Flatten(), {}, frame), np.c_[X[:, :2], X[:, 2] > 0])


def test_an_outside_model_may_take_its_frames_in_any_place():
    def loss(params, batch):
        return LINE(params, (batch[1], batch[0]))

    descent, target = jn.Descent(jax.value_and_grad(loss), SGD, batch_size=None), FRAME[["age"]]
    run, _ = jn.fit(descent, line_run(), (target, FRAME), epochs=1)
    assert_close(jn.predict(lambda _, x: x, run, FRAME), X)
    with pytest.raises(ValueError, match="columns"):
        jn.predict(lambda _, x: x, run, TURNED)


def test_names_are_added_to_and_never_lost_or_replaced(tmp_path):
    target = pd.DataFrame(Y, columns=["y"])
    assert len(train((FRAME, target), train((X, target))).columns) == 2
    first = train((FRAME, Y), checkpoint=tmp_path)
    assert train((X, Y), checkpoint=tmp_path).columns == first.columns
    with pytest.raises(ValueError, match="another order"):
        train((FRAME.set_axis(TURNED.columns, axis=1), Y), checkpoint=tmp_path)
