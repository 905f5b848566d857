import os
import pickle
import socket
import subprocess
import sys

import pytest

import jaxnet as jn
from tests.train.problems import (
    IMAGES,
    LABELS,
    ROOT,
    assert_close,
    assert_identical,
    cnn,
    whole_batches,
)


@pytest.mark.ci
def test_two_processes_train_one_model(tmp_path):
    """Each has two devices and a folder of its own, as on machines that share no disk."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    homes, members = [tmp_path / "0", tmp_path / "1"], []
    env = os.environ | {"no_proxy": "127.0.0.1", "TERM": "xterm"}
    try:
        for home in homes:
            home.mkdir()
            command = [sys.executable, "-m", "tests.train.one_process", home.name, address, home]
            members.append(subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE))
        alone = jn.fit(*cnn(), (IMAGES, LABELS), epochs=6)
        read = jn.fit(*cnn(), whole_batches, epochs=3, validation=whole_batches)
        stepped = jn.Descent.step(*cnn(), (IMAGES[:20], LABELS[:20]))
        for member in members:
            errors = member.communicate(timeout=300)[1].decode()
            assert member.returncode == 0, errors
    finally:
        for member in members:
            member.kill()
    leader, other = (pickle.loads((home / "results.pickle").read_bytes()) for home in homes)

    assert_close(leader["resumed"], alone)
    assert_close(leader["streamed"], stepped)
    assert_identical(other["resumed"], leader["resumed"])

    saved = jn.load(homes[0] / "checkpoints" / "from-epoch-0.safetensors", alone[0])
    assert_identical(saved, leader["resumed"][0])
    assert not (homes[1] / "checkpoints").exists()
    assert "6/6" in leader["shown"]
    assert other["shown"] == ""

    for results in (leader, other):  # all stop together, and know why
        assert "CheckpointError: epochs is 1" in results["fewer"]
        assert "data must be the same in every process" in results["other data"]
        assert "SaveError" in results["full disk"]
        assert "different numbers or shapes of batches" in results["uneven"]
        assert_close([results["shares"], results["whole batches"]], [read, read])
        assert results["ctrl-c"] == 1
