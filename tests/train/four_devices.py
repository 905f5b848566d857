"""Tests that need four devices. test_devices.py runs them in a process that has those."""

import re
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxnet as jn
from jaxnet.core.programs.jitted import Jitted
from jaxnet.train import trainer
from jaxnet.train.data import source
from tests.train.problems import (
    IMAGES,
    LABELS,
    LINE_DESCENT,
    X,
    Y,
    assert_close,
    assert_identical,
    cnn,
    compilations,
    line_run,
    whole_batches,
)

DATA = IMAGES, LABELS
ROW = jax.make_mesh((4,), ("data",))
MESHES = {
    "explicit": ROW,
    "automatic": Mesh(np.array(jax.devices()), ("batch",)),
    "two axes": jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto)),
}


def train(mesh, epochs=3, **options):
    return jn.fit(*cnn(11), DATA, epochs=epochs, validation=DATA, mesh=mesh, **options)


@cache
def on_one_device(epochs=3):
    """Batches of 11, 11 and 1: four devices divide none of them."""
    return train(None, epochs)


@pytest.mark.parametrize("mesh", MESHES)
def test_any_mesh_gives_the_result_of_one_device(mesh):
    assert_close(train(MESHES[mesh]), on_one_device())


def test_a_mixed_network_on_a_mesh_and_from_a_checkpoint(tmp_path):
    descent, run = cnn(11)
    objective = replace(descent.objective, net=jn.mixed(descent.objective.net))
    train = partial(jn.fit, replace(descent, objective=objective), run, DATA)
    train(epochs=1, mesh=ROW, checkpoint=tmp_path)
    resumed = train(epochs=3, mesh=ROW, checkpoint=tmp_path)
    assert_identical(resumed, train(epochs=3, mesh=ROW))
    assert resumed[1].loss == pytest.approx(on_one_device()[1].loss, rel=0.02)


def test_a_full_batch_on_three_of_the_devices():
    descent = jn.Descent(LINE_DESCENT.objective, LINE_DESCENT.optimizer, batch_size=None)
    one, three = (
        jn.fit(descent, line_run(), (X, Y), epochs=3, mesh=mesh)
        for mesh in (None, Mesh(np.array(jax.devices()[1:]), ("x",)))
    )
    assert_close(three, one)


@pytest.fixture
def programs(monkeypatch):
    """The latest program that the trainer ran for each of its functions."""
    found = {}

    def spied(function, plan):
        def run(*arrays):
            found[function] = jax.jit(partial(function, plan)).lower(*arrays).compile()
            return Jitted(function, plan)(*arrays)

        return run

    monkeypatch.setattr(trainer, "Jitted", spied)
    return found


def test_each_device_gets_a_share_of_the_batch(programs):
    train(ROW, epochs=1)
    text = programs[trainer.take_stretch].as_text()
    rows = {int(n) for n in re.findall(r"f32\[(\d+),4,4,2\]", text)}  # Conv's output
    assert rows == {3, 1, 6}  # a quarter of 11, of 1 and of the 23 for validation, rounded up
    assert "all-reduce" in text


def test_the_run_that_comes_back_is_an_ordinary_one(tmp_path):
    descent, (run, _), (expected, _) = cnn(11)[0], train(ROW), on_one_device()
    net = descent.objective.net
    assert_close(jn.predict(net, run, IMAGES), jn.predict(net, expected, IMAGES))
    assert_close(jn.evaluate(descent.objective, run, DATA), on_one_device()[1].validation_loss[-1])
    jn.save(tmp_path / "run", run)
    assert_identical(jn.load(tmp_path / "run", run), run)
    with compilations() as compiled:
        further = [
            jn.fit(descent, run, DATA, epochs=2, validation=DATA, mesh=m) for m in (None, ROW)
        ]
    assert not compiled
    assert_close(further[0][0], on_one_device(5)[0])
    assert_identical(further[1][0], train(ROW, 5)[0])


def test_a_checkpoint_moves_between_device_counts(tmp_path):
    train(ROW, 1, checkpoint=tmp_path)
    assert_identical(train(ROW, 2, checkpoint=tmp_path), train(ROW, 2))
    assert_close(train(None, 3, checkpoint=tmp_path), on_one_device())


def test_the_caller_may_have_set_the_mesh_and_sharded_the_data(tmp_path):
    data = X[:20], Y[:20]
    expected = jn.fit(LINE_DESCENT, line_run(), data, epochs=2)
    sharded = jax.device_put(data, NamedSharding(ROW, PartitionSpec("data")))
    with jax.set_mesh(ROW):
        got = jn.fit(LINE_DESCENT, line_run(), sharded, epochs=2, mesh=ROW, checkpoint=tmp_path)
    assert_close(got, expected)


def test_a_step_splits_a_batch_that_is_already_sharded():
    descent, run = cnn()
    data = IMAGES[:20], LABELS[:20]
    mesh = MESHES["automatic"]
    with jax.set_mesh(mesh):
        got = descent.step(run, jax.device_put(data, PartitionSpec("batch")))
    assert_close(got, descent.step(run, data))


@pytest.mark.parametrize("in_context", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mesh", ["explicit", pytest.param("two axes", marks=pytest.mark.slow)])
def test_explicitly_sharded_data_needs_no_other_argument(mesh, in_context, tmp_path):
    (descent, run), data, mesh = cnn(), (IMAGES[:20], LABELS[:20]), MESHES[mesh]
    objective, mode = descent.objective, run.mode(train=True)

    def results(data, folder):
        return (
            descent.step(run, data),
            jax.jit(descent.epoch)(run, data),
            jn.fit(descent, run, data, epochs=2, validation=data, checkpoint=tmp_path / folder),
            objective.value_and_grad(run.params, data, mode),
            jn.evaluate(objective, run, data, batch_size=8),
            jn.predict(objective.net, run, data[0], batch_size=8),
        )

    expected = results(data, "whole")
    sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec(mesh.axis_names[0])))
    with jax.set_mesh(mesh) if in_context else nullcontext():
        assert_close(results(sharded, "sharded"), expected)


@pytest.mark.slow
def test_a_stream_with_every_option_gives_the_result_of_one_device(tmp_path):
    def train(mesh, epochs, folder=None):
        options = {"metrics": {"accuracy": jn.accuracy}, "stop": jn.EarlyStopping(9)}
        data = {"data": whole_batches, "validation": whole_batches, "checkpoint": folder}
        return jn.fit(*cnn(), epochs=epochs, mesh=mesh, **data, **options)

    train(ROW, 1, tmp_path)
    assert_identical(train(ROW, 3, tmp_path), train(ROW, 3))
    assert_close(train(ROW, 3), train(None, 3))


def test_no_device_holds_all_of_a_mapped_file(tmp_path, monkeypatch, programs):
    monkeypatch.setattr(source, "PIECE_BYTES", 64)
    np.save(tmp_path / "x.npy", np.tile(X, (4, 1)))
    data = np.load(tmp_path / "x.npy", mmap_mode="r"), np.tile(Y, (4, 1))
    descent = jn.Descent(LINE_DESCENT.objective, LINE_DESCENT.optimizer, batch_size=4)
    got = jn.fit(descent, line_run(), data, epochs=2, validation=data, mesh=ROW)
    x, _ = programs[trainer.take_piece].input_shardings[0][1]
    assert x.shard_shape((1, 4, 3)) == (1, 1, 3)
    assert_close(got, jn.fit(descent, line_run(), data, epochs=2, validation=data))


def test_a_check_tells_two_meshes_of_one_shape_apart():
    for devices in np.reshape(jax.devices(), (2, 2)):
        mesh, rows = jax.sharding.Mesh(devices, "i"), jax.P("i")
        cube = jax.shard_map(lambda x: x**3, mesh=mesh, in_specs=rows, out_specs=rows)
        x = jax.device_put(np.float32([1, 2]), jax.NamedSharding(mesh, rows))
        assert jn.check_vjp(cube, x)


def test_errors_are_the_same_as_on_one_device():
    images = IMAGES.copy()
    images[20] = np.nan
    with pytest.raises(ValueError, match=r"data\[0\] holds NaN at index \(20,"):
        jn.fit(*cnn(11), (images, LABELS), epochs=1, validation=DATA, mesh=ROW)
