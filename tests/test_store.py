"""Compiled code is reused when it computes the same, and neither runs stale nor piles up."""

import gc
import os
import pickle
import sys
import types
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import psutil
import pytest

import jaxnet as jn
from jaxnet.core.programs import store
from jaxnet.core.programs.equality import key_of
from jaxnet.core.programs.jitted import Jitted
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
    assert Jitted(apply, f)(x) == 3
    with compilations() as compiled:
        assert Jitted(apply, f)(x) == 3
    assert not compiled
    change()
    assert Jitted(apply, f)(x) == 6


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


def usual(rate=0.1):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, 10, 100)
    return mlp(), optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule)), jn.accuracy


def test_only_what_is_built_in_is_known_without_a_trace():
    assert key_of(usual()) == key_of(usual()) != key_of(usual(0.2))
    assert len({key_of(optax.scale(factor)) for factor in (0.0, -0.0, 0, False)}) == 4
    users = Settings(), optax.sgd(lambda step: SCALE), jax.value_and_grad(from_a_global)
    for thing in (*users, jn.Dense(1, w_init=lambda *_: None), optax.sgd(np.ones(1))):
        assert key_of(thing) is None


@pytest.mark.parametrize("rate", [lambda: 0.1, lambda: lambda step: 0.1], ids=["plain", "users"])
def test_an_equal_optimiser_made_anew_compiles_nothing(rate):
    def train():
        descent = jn.Descent(LINE, optax.sgd(rate()), batch_size=None)
        run = descent.init(LINE_PARAMS, KEY)
        return jn.fit(descent, run, (X, Y), epochs=1)[0].params, descent.step(run, (X, Y))[0].params

    train()
    with compilations() as compiled:
        for params in train():
            chex.assert_trees_all_close(params, line_step(LINE_PARAMS, X, Y, 0.1)[0], rtol=1e-5)
    assert not compiled


def test_a_flax_module_under_remat_reads_a_global_again(monkeypatch):
    linen = pytest.importorskip("flax.linen")

    class Scaled(linen.Module):
        def __call__(self, x):
            return SCALE * x

    model, x = linen.remat(Scaled)(), np.float32([3])
    assert jn.predict(model.apply, {}, x) == 3
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert jn.predict(model.apply, {}, x) == 6


def test_nothing_outlives_clearing_jaxs_caches():
    thing = Settings()
    held, x = Jitted(apply, thing), np.float32([3])
    assert held(x) == 3
    thing.scale = 2.0
    jax.clear_caches()
    assert held(x) == 6


def test_a_layer_whose_init_reads_a_changed_value_takes_its_fresh_parameters():
    width = [2]

    @dataclass(frozen=True)
    class Project(jn.AutodiffLayer):
        def init(self, key, x):
            return {"w": np.ones((x.shape[-1], width[0]), np.float32)}

        def forward(self, params, x, mode):
            return x @ params["w"], None

    layer = Project()
    for width[0] in (2, 5):
        assert layer(layer.init(KEY, X), X).shape == (len(X), width[0])
    with pytest.raises(jn.LayerError, match="expected"):
        layer({"w": np.ones((3, 4), np.float32)}, X)


def test_an_option_that_holds_a_dict():
    name = "jax_pjrt_client_create_options"
    jax.devices()  # the backend must not start with it
    jax.config.update(name, {"unheard of": 1})
    try:
        assert jn.predict(jn.Relu(), {}, np.float32([[-1, 2]])).tolist() == [[0, 2]]
    finally:
        jax.config.update(name, None)


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    expected = jn.Dense(3).init(KEY, X)
    monkeypatch.setitem(store.QUICK, "xla_dropped_in_this_release", True)
    store.STORE.cache_clear()
    chex.assert_trees_all_equal(jn.Dense(3).init(KEY, X), expected)


def test_a_file_that_the_function_reads_is_read_again(tmp_path):
    path = str(tmp_path / "scale.npy")
    for scale in (1, 2):
        np.save(path, np.float32(scale))
        assert Jitted(apply, lambda x: np.load(path) * x)(np.float32(3)) == 3 * scale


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
    first = Jitted(apply, logging_to(logs[0]))
    first.shapes(X)
    Jitted(apply, logging_to(logs[1]))(X)
    jax.effects_barrier()
    assert logs == ([], [1])


def test_one_function_with_two_rules_gives_two_gradients():
    def with_slope(slope):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return f

    assert [jax.grad(Jitted(apply, with_slope(slope)))(1.0) for slope in (2.0, 3.0)] == [2, 3]


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize(
    "call",
    [
        lambda n: jn.chain(jn.Dense(n), jn.BatchNorm(), jn.Dense(2)).init(KEY, X),
        lambda n: jn.predict(jn.Tanh(), {}, np.ones((n, 2), np.float32)),
        lambda n: jn.predict(lambda _, x: n * x, {}, X),
        lambda n: jn.check_layer(jn.Tanh(), {}, np.ones((n, 2), np.float32)),
        lambda n: jn.check_vjp(jax.nn.softplus, np.ones(n, np.float32)),
        lambda n: jn.check_finite(lambda x: jax.numpy.where(x > 0, x, 0).var(), X),
    ],
    ids=["init", "predict", "predict a function", "check_layer", "check_vjp", "check_finite"],
)
def test_new_shapes_and_settings_leave_no_more_programs(call, monkeypatch):
    monkeypatch.setattr(store, "ROOM", 0)  # it keeps the latest alone
    counts = []
    for n in (131, 132, 133):
        call(n)
        counts.append(live_programs())
    assert counts[2] <= counts[1]


def test_a_stream_with_more_shapes_than_the_store_holds_compiles_each_once(monkeypatch):
    monkeypatch.setattr(store, "ROOM", 2)
    descent = jn.Descent(LINE, SGD, batch_size=None)
    with compilations() as compiled:
        jn.fit(
            descent,
            descent.init(LINE_PARAMS, KEY),
            lambda epoch: [(X[:n], Y[:n]) for n in range(1, 5)],
            epochs=2,
            on_epoch=lambda run, _: int(run.epoch) == 1 and compiled.clear(),
        )
    assert not compiled


def test_a_repeated_call_still_sees_other_arguments_and_settings():
    first, second = Settings(), Settings()
    Jitted(apply, first)(np.float32([1]))
    again = Jitted(apply, second)
    assert [again(np.float32([3])) for _ in range(3)] == [3] * 3
    first.scale = 5.0  # the program came from it, and is not to be traced from it again
    assert again(np.float32([3, 4])).tolist() == [3, 4]
    assert [again(np.float64([3])).dtype for _ in range(3)] == [np.float32] * 3
    with jax.enable_x64(True):
        assert again(np.float64([3])).dtype == np.float64


def test_an_array_that_is_written_to_does_not_spoil_the_program_of_its_equal():
    first, second, x = *aligned_twos(2), np.ones(5000, np.float32)
    assert Jitted(apply, partial(jax.numpy.multiply, first))(x)[0] == 2
    held = Jitted(apply, partial(jax.numpy.multiply, second))
    assert held(x)[0] == 2
    first[:] = 3
    assert held(x)[0] == Jitted(apply, partial(jax.numpy.multiply, second))(x)[0] == 2


def test_nor_does_a_single_number_that_is_written_to():
    first, second = np.array(3, np.float32), np.array(3, np.float32)
    assert Jitted(apply, lambda x: x * first)(np.float32(1)) == 3
    first[...] = 5
    with jax.default_matmul_precision("highest"):  # so that it is lowered again
        assert Jitted(apply, lambda x: x * second)(np.float32(1)) == 3
    assert Jitted(apply, lambda x: x + 2)(1.0).weak_type


def test_a_named_axis_of_another_size_is_seen():
    mean = jax.vmap(Jitted(apply, partial(jax.lax.pmean, axis_name="i")), axis_name="i")
    assert [mean(np.full(size, 4.0))[0] for size in (2, 8)] == [4, 4]


def test_a_patched_rule_and_a_class_without_a_module_are_the_users(monkeypatch):
    x = np.float32([[3]])
    assert jn.predict(jn.Relu(), {}, x) == 3
    monkeypatch.setattr(jn.Relu, "forward", lambda self, params, x, mode: (2 * x, x))
    assert jn.predict(jn.Relu(), {}, x) == 6
    assert key_of(type("Made", (jn.Tanh,), {"__module__": "builtins"})()) is None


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
