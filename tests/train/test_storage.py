import hashlib
import json
import os
import pickle
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import jaxnet as jn
from tests.train.problems import (
    ADAM,
    KEY,
    LINE,
    LINE_PARAMS,
    X,
    assert_identical,
    files_limited_to,
)

TREE = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "key": KEY}


@pytest.fixture
def path(tmp_path):
    jn.save(tmp_path / "tree.safetensors", TREE)
    return tmp_path / "tree.safetensors"


def rewrite(path, **changes):
    with safe_open(path, "np") as file:
        metadata = file.metadata() | changes
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), metadata))


def adam_run(dtype):
    params = jax.tree.map(lambda a: a.astype(dtype), LINE_PARAMS)
    return jn.Descent(LINE, ADAM, batch_size=5).init(params, jax.random.key(7))


def test_a_run_comes_back_whole_under_readable_names(tmp_path):
    run, path = adam_run(jnp.bfloat16), str(tmp_path / "new" / "folder" / "run.safetensors")
    jn.save(path, run)
    for like in (run, jax.eval_shape(lambda: run)):
        loaded = jn.load(path, like)
        assert_identical(loaded, run)
        assert loaded.key.dtype == run.key.dtype
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))
    assert_identical(jn.load(path, run.params), run.params)
    with safe_open(path, "np") as file:
        assert {"params/w", "opt_state/0/mu/w", "key", "epoch", "step"} <= set(file.keys())


@pytest.mark.parametrize(
    "tree",
    [
        {"transposed": X.T, "strided": X[::2, ::-1], "repeated": np.broadcast_to(X[0], (4, 3))},
        [np.float64(0.1), np.zeros((0, 3)), np.array([True]), np.array([1 + 2j], "complex64")],
        (3, 0.1, True, None, {"é/x": np.array([np.nan, -np.inf], "float16")}),
        jax.random.key(1, impl="rbg"),
        X,
        {},
    ],
)
def test_odd_trees_come_back(tree, path):
    jn.save(path, tree)
    loaded = jn.load(path, tree)
    assert_identical(loaded, tree)
    assert [isinstance(leaf, int) for leaf in jax.tree.leaves(loaded)] == [
        isinstance(leaf, int) for leaf in jax.tree.leaves(tree)
    ]


def test_foreign_byte_order_keeps_its_values(path):
    jn.save(path, X.astype(">f4"))
    assert_identical(jn.load(path, X), X)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"f": len}, "f is of type builtin"),
        ({"z": np.zeros(1, complex)}, "z has dtype complex128"),
        ({"z": np.array(["text"], object)}, "z has dtype object"),
        ({"a/b": X, "a": {"b": X}}, "'a/b', which is taken"),
        ({"__metadata__": X}, "which is taken"),
    ],
)
def test_what_cannot_be_kept_is_refused_and_spoils_nothing(tree, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.save(path, tree)
    assert_identical(jn.load(path, TREE), TREE)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (TREE | {"w": TREE["w"].T}, r"w in .* has shape \(2, 3\), expected \(3, 2\)"),
        (TREE | {"w": TREE["w"].astype(jnp.bfloat16)}, "w in .* dtype float32, expected bfloat16"),
        (TREE | {"key": jax.random.key(0, impl="rbg")}, "key in .* dtype key<fry>"),
        (TREE | {"b": X}, "lacks b; it holds key, w"),
        ({"key": KEY}, "holds w, which"),
    ],
)
def test_a_leaf_that_differs_is_named(like, message, path):
    with pytest.raises(jn.CheckpointError, match=message):
        jn.load(path, like)


def test_float64_is_not_narrowed_in_silence(path):
    with jax.enable_x64(True):
        wide = jnp.asarray(np.array([0.1]))
        jn.save(path, wide)
        assert_identical(jn.load(path, wide), wide)
    with pytest.raises(jn.CheckpointError, match="enable_x64"):
        jn.load(path, wide)


def test_every_truncation_and_every_changed_byte_is_caught(path):
    whole = path.read_bytes()
    cut = [whole[:size] for size in range(len(whole))]
    changed = [whole[:i] + bytes([byte ^ 1]) + whole[i + 1 :] for i, byte in enumerate(whole)]
    for content in (*cut, *changed, whole + b"\0"):
        path.write_bytes(content)
        with pytest.raises(jn.CheckpointError, match=path.name):
            jn.load(path, TREE)


def test_foreign_and_newer_files_are_called_so(path):
    rewrite(path, version="5")
    with pytest.raises(jn.CheckpointError, match=r"version 5.*newer jaxnet"):
        jn.load(path, TREE)
    safetensors.numpy.save_file({"w": TREE["w"]}, path)
    with pytest.raises(jn.CheckpointError, match="jaxnet did not write"):
        jn.load(path, TREE)
    path.write_bytes(pickle.dumps(X))
    with pytest.raises(jn.CheckpointError, match="not a safetensors file"):
        jn.load(path, TREE)


def test_the_file_is_as_the_manual_says(path):
    sha = hashlib.sha256(b"key\0uint32\0" + b"2\0" + bytes(8))
    sha.update(b"w\0float32\0" + b"2,3\0" + TREE["w"].tobytes())
    with safe_open(path, "np") as file:
        assert file.metadata() == {
            "format": "jaxnet",
            "version": "1",
            "keys": json.dumps({"key": "threefry2x32"}),
            "sha256": sha.hexdigest(),
        }


def test_a_version_1_file_still_opens():
    run = jn.load(Path(__file__).parent / "version_1" / "run.safetensors", adam_run(jnp.bfloat16))
    assert_identical(run, adam_run(jnp.bfloat16))


def test_a_write_that_runs_out_of_room_leaves_the_old_file_alone(path):
    with files_limited_to(500), pytest.raises(OSError, match="too large"):
        jn.save(path, np.zeros(1000))
    assert_identical(jn.load(path, TREE), TREE)
    assert list(path.parent.iterdir()) == [path]


def test_the_bytes_reach_the_disk_before_the_name_and_the_name_after(path, monkeypatch):
    flushes, old = [], path.read_bytes()

    def note(descriptor):
        status = os.fstat(descriptor)
        what = "folder" if stat.S_ISDIR(status.st_mode) else status.st_size
        flushes.append((what, path.read_bytes() == old))

    monkeypatch.setattr(os, "fsync", note)
    jn.save(path, X)
    assert flushes == [(path.stat().st_size, True), ("folder", False)]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions(mode, path):
    path.chmod(mode)
    jn.save(path, X)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_escape_codes_in_a_files_names_stay_text(path):
    jn.save(path, {"\x1b[2J\x9b": X})
    with pytest.raises(jn.CheckpointError) as caught:
        jn.load(path, TREE)
    assert str(caught.value).endswith(r"it holds \x1b[2J\x9b")


def test_a_tilde_is_the_home_folder_and_a_folder_names_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    jn.save("~/line.safetensors", LINE_PARAMS)
    assert (tmp_path / "line.safetensors").is_file()
    with pytest.raises(IsADirectoryError, match=r"holds line\.safetensors"):
        jn.load("~", LINE_PARAMS)
