"""Runs stored by each version open and resume, though training has changed since."""

import shutil
from pathlib import Path

import pytest

import jaxnet as jn
from jaxnet.train.checkpoints import identity
from tests.train import stored
from tests.train.problems import assert_close, assert_identical, line_run

HERE, FIRST = Path(__file__).parent, "from-epoch-0.safetensors"


@pytest.mark.parametrize(
    "name",
    ["weighted", *(pytest.param(n, marks=pytest.mark.ci) for n in ("outside", "half", "padded"))],
)
def test_version_2_resumes_where_version_3_computes_otherwise(name, tmp_path, monkeypatch):
    """Each file has two epochs of that call in `stored`, by commit b8bbc82 on jax 0.10."""
    train = getattr(stored, name)
    shutil.copy(HERE / "version_2_since_changed" / f"{name}.safetensors", tmp_path / FIRST)
    old = train(tmp_path, 2)[1].loss
    assert old.tolist() != pytest.approx(train(None, 2)[1].loss.tolist(), rel=1e-3)
    resumed = train(tmp_path, 4)
    assert resumed[1].loss[:2].tolist() == old.tolist()
    monkeypatch.setattr(identity, "_source_digest", lambda: "a later release")
    monkeypatch.setattr(identity.Identity, "other_program", lambda *_: "network")
    assert_identical(train(tmp_path, 4), resumed)


@pytest.mark.parametrize("name", ["root_mean", pytest.param("injected", marks=pytest.mark.ci)])
def test_version_3_resumes_where_version_4_computes_otherwise(name, tmp_path):
    """Each file has two epochs of that call in `stored`, by commit cc95787 on jax 0.10."""
    train = getattr(stored, name)
    shutil.copy(HERE / "version_3_since_changed" / f"{name}.safetensors", tmp_path / FIRST)
    old = train(tmp_path, 2)[1].validation_loss
    assert old.tolist() != pytest.approx(train(None, 2)[1].validation_loss.tolist(), rel=1e-3)
    assert train(tmp_path, 4)[1].validation_loss[:2].tolist() == old.tolist()


@pytest.mark.parametrize("version", [3, 4])
def test_a_run_with_frames_resumes(version, tmp_path):
    """The file has two epochs of `stored.with_frames`, on jax 0.10."""
    shutil.copy(HERE / f"version_{version}" / FIRST, tmp_path)
    assert jn.load(tmp_path / FIRST, line_run()).columns == (("[0]", ("age", "height", "größe")),)
    assert_close(stored.with_frames(tmp_path, 4), stored.with_frames(None, 4))
