import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxnet as jn
from jaxnet.train import trainer
from tests.train.problems import LINE_DESCENT, X, Y, assert_identical, before_each_stretch, line_run


def train(epochs, **options):
    return jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=epochs, **options)


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_in_third_epoch(times, monkeypatch):
    def press(finished, epochs):
        for _ in range(times * (finished == 2)):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(trainer, "STRETCH_SECONDS", 0)
    before_each_stretch(monkeypatch, press)


@pytest.mark.parametrize(("presses", "kept"), [(1, 3), (2, 2)])
@pytest.mark.parametrize("saving", [False, True])
def test_ctrl_c_keeps_the_last_finished_epoch(presses, kept, saving, tmp_path, monkeypatch):
    press_in_third_epoch(presses, monkeypatch)
    with pytest.raises(KeyboardInterrupt, match=f"after epoch {kept},") as caught:
        train(10, checkpoint=tmp_path if saving else None)
    monkeypatch.undo()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_identical((caught.value.run, caught.value.history), train(kept))
    if saving:
        assert f"saved in {tmp_path}" in caught.value.__notes__[0]
        assert jn.load(tmp_path / "from-epoch-0.safetensors", line_run()).epoch == kept
        assert_identical(train(10, checkpoint=tmp_path), train(10))


def test_ctrl_c_in_the_last_epoch_still_stops_the_script(monkeypatch):
    press_in_third_epoch(1, monkeypatch)
    with pytest.raises(jn.Interrupted, match="after epoch 3,"):
        train(3)


def test_a_signal_from_outside_stops_an_endless_run(monkeypatch):
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    before_each_stretch(monkeypatch, lambda *_: (monkeypatch.undo(), timer.start()))
    with pytest.raises(jn.Interrupted) as caught:
        train(10**9)
    assert_identical((caught.value.run, caught.value.history), train(int(caught.value.run.epoch)))


def test_the_programs_own_handler_stays_in_charge(monkeypatch):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    press_in_third_epoch(1, monkeypatch)
    assert (train(5)[0].epoch, heard) == (5, [True])


def test_fit_runs_in_any_thread():
    with ThreadPoolExecutor() as pool:
        assert_identical(pool.submit(train, 2).result(), train(2))
