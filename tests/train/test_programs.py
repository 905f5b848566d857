"""Compiled code is reused when it computes the same, and neither runs stale nor piles up."""

import gc
import os
import pickle
import sys
import types
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import psutil
import pytest

import jaxnet as jn
from jaxnet.train.evaluate import _outputs
from jaxnet.train.programs import cache
from jaxnet.train.programs.cache import Compiled
from jaxnet.train.programs.snapshot import snapshot
from tests.check.rules import aligned_twos
from tests.train.problems import KEY, LINE, LINE_PARAMS, SGD, X, Y, compilations, line_step, mlp

SCALE = 1.0


class Settings:
    scale = 1.0

    def __call__(self, x):
        return self.scale * x


class Slotted:
    __slots__ = ("scale",)


def from_a_global(x):
    return SCALE * x


def changing_functions(patch):
    """Functions that multiply by 1, each with a way to make that 2."""
    table, array, thing, slotted = {"scale": [1.0]}, np.ones(1, np.float32), Settings(), Slotted()
    module, cell, slotted.scale = types.ModuleType("config"), 1.0, 1.0
    module.scale = 1.0
    patch.setitem(sys.modules, "config", module)
    patch.setenv("SCALE", "1")

    def rebind():
        nonlocal cell
        cell = 2.0

    def importing(x):
        import config

        return config.scale * x

    def tagged(x):
        return tagged.scale * x

    tagged.scale = 1.0
    return {
        "closure": (lambda x: cell * x, rebind),
        "global": (lambda x: from_a_global(x), partial(patch.setitem, globals(), "SCALE", 2.0)),
        "list": (lambda x, t=table: t["scale"][0] * x, partial(table["scale"].insert, 0, 2.0)),
        "array": (partial(jax.numpy.multiply, array), partial(array.fill, 2)),
        "attribute": (thing.__call__, partial(setattr, thing, "scale", 2.0)),
        "class": (thing, partial(patch.setattr, Settings, "scale", 2.0)),
        "slot": (lambda x: slotted.scale * x, partial(setattr, slotted, "scale", 2.0)),
        "module": (lambda x: module.scale * x, partial(setattr, module, "scale", 2.0)),
        "import": (importing, partial(setattr, module, "scale", 2.0)),
        "function": (tagged, partial(setattr, tagged, "scale", 2.0)),
        "outside": (lambda x: float(os.environ["SCALE"]) * x, partial(patch.setenv, "SCALE", "2")),
    }


def apply(f, x):
    return f(x)


@pytest.mark.parametrize(
    "where",
    "closure global list array attribute class slot module import function outside".split(),  # noqa: SIM905
)
def test_a_value_that_changed_is_seen_wherever_it_lives(where, monkeypatch):
    f, change = changing_functions(monkeypatch)[where]
    x = np.float32([3])
    assert Compiled(apply, f)(x) == 3
    with compilations() as compiled:
        assert Compiled(apply, f)(x) == 3
    assert not compiled
    change()
    assert Compiled(apply, f)(x) == 6


def test_fit_and_evaluate_use_the_present_value_of_a_closure():
    scale = [1.0]

    @dataclass(frozen=True)
    class Scaled(jn.MeanSquaredError):
        def forward(self, y, target):
            losses, saved = super().forward(y, target)
            return scale[0] * losses, saved

    descent = jn.Descent(jn.Objective(LINE.net, Scaled()), SGD, batch_size=None)
    run, loss = descent.init(LINE_PARAMS, KEY), line_step(LINE_PARAMS, X, Y, 0)[1]
    for scale[0] in (1.0, 3.0):
        assert jn.fit(descent, run, (X, Y), epochs=1)[1].loss == pytest.approx([scale[0] * loss])
        assert jn.evaluate(descent.objective, run, (X, Y)) == pytest.approx(scale[0] * loss)


def test_the_usual_things_need_no_second_trace():
    def make():
        schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 10, 100)
        optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))
        return mlp(), optimizer, jax.value_and_grad(lambda p, b: Settings()(p).sum()), jn.accuracy

    assert snapshot(make()) is not None
    assert snapshot(make()) == snapshot(make())


def test_a_file_that_the_function_reads_is_read_again(tmp_path):
    path = str(tmp_path / "scale.npy")
    for scale in (1, 2):
        np.save(path, np.float32(scale))
        assert Compiled(apply, lambda x: np.load(path) * x)(np.float32(3)) == 3 * scale


def test_a_rate_may_be_traced_while_the_run_and_the_data_are_not():
    def loss_after_a_step(rate):
        descent = jn.Descent(LINE, optax.sgd(rate), batch_size=None)
        return LINE(descent.step(start, (X, Y))[0].params, (X, Y))

    start, rates = jn.Descent(LINE, SGD, batch_size=None).init(LINE_PARAMS, KEY), [0.1, 0.2]
    expected = [line_step(line_step(LINE_PARAMS, X, Y, rate)[0], X, Y, 0)[1] for rate in rates]
    assert jax.vmap(loss_after_a_step)(np.array(rates)).tolist() == pytest.approx(expected, 1e-5)


def test_a_callback_reaches_its_own_list():
    def logging_to(log):
        return lambda x: jax.debug.callback(lambda: log.append(1))

    logs = [], []
    first = Compiled(apply, logging_to(logs[0]))
    first.shapes(X)
    Compiled(apply, logging_to(logs[1]))(X)
    jax.effects_barrier()
    assert logs == ([], [1])


def test_one_function_with_two_rules_gives_two_gradients():
    def with_slope(slope):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return f

    assert [jax.grad(Compiled(apply, with_slope(slope)))(1.0) for slope in (2.0, 3.0)] == [2, 3]


def test_old_programs_and_their_settings_are_let_go(monkeypatch):
    monkeypatch.setattr(cache, "KEPT_PROGRAMS", 2)
    alive = []
    for scale in range(2, 7):
        thing = Settings()
        thing.scale = scale
        Compiled(apply, thing)(X)
        alive.append(weakref.ref(thing))
    gc.collect()
    assert [ref() is not None for ref in alive] == [False, False, False, True, True]


def test_a_repeated_call_still_sees_other_arguments_and_settings():
    first, second = Settings(), Settings()
    Compiled(apply, first)(np.float32([1]))
    again = Compiled(apply, second)
    assert [again(np.float32([3])) for _ in range(3)] == [3] * 3
    first.scale = 5.0  # the program came from it, and is not to be traced from it again
    assert again(np.float32([3, 4])).tolist() == [3, 4]
    assert [again(np.float64([3])).dtype for _ in range(3)] == [np.float32] * 3
    with jax.enable_x64(True):
        assert again(np.float64([3])).dtype == np.float64


def test_an_array_that_is_written_to_does_not_spoil_the_program_of_its_equal():
    first, second, x = *aligned_twos(2), np.ones(5000, np.float32)
    assert Compiled(apply, partial(jax.numpy.multiply, first))(x)[0] == 2
    first[:] = 3
    assert Compiled(apply, partial(jax.numpy.multiply, second))(x)[0] == 2


def test_only_what_cannot_change_is_kept():
    usual = mlp(), optax.adam(0.1), 3
    assert cache.kept(slice, *usual) is cache.kept(slice, *usual)
    for changeable in (Settings(), from_a_global, optax.sgd(lambda step: SCALE), ([1],)):
        assert cache.kept(slice, changeable) is not cache.kept(slice, changeable)


def test_a_network_that_is_called_at_many_shapes_holds_no_more_programs(monkeypatch):
    monkeypatch.setattr(cache, "KEPT_PROGRAMS", 2)
    net, programs = jn.Tanh(), weakref.WeakSet()
    for count in range(1, 5):
        for _ in range(3):
            jn.predict(net, {}, X[:count])
        programs.update(cache._recent[_outputs])
    gc.collect()
    assert len(programs) == 2


def test_a_descent_that_has_stepped_can_be_pickled():
    descent = jn.Descent(LINE, optax.GradientTransformation(no_state, downhill), batch_size=None)
    run = descent.init(LINE_PARAMS, KEY)
    assert descent.step(run, (X, Y))[1] == pickle.loads(pickle.dumps(descent)).step(run, (X, Y))[1]


def no_state(params):
    return ()


def downhill(grads, state, params):
    return optax.tree.scale(-0.1, grads), state


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_a_sweep(tmp_path):
    def usage():
        gc.collect()
        maps = len(Path("/proc/self/maps").read_text().splitlines())
        return np.array([psutil.Process().memory_info().rss / 2**20, maps])

    for index, rate in enumerate(np.geomspace(1e-4, 1e-2, 300)):
        descent = jn.Descent(LINE, optax.adam(rate), batch_size=5)
        run = descent.init(LINE_PARAMS, KEY)
        jn.fit(descent, run, (X, Y), epochs=1, checkpoint=tmp_path / str(index))
        if index == 50:
            settled = usage()
    megabytes, maps = usage() - settled
    print(megabytes, maps)
    assert megabytes < 100
    assert maps < 1000
