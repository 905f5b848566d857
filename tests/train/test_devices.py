import os
import subprocess
import sys

import pytest

from tests.train.problems import ROOT


@pytest.mark.parametrize(
    "which",
    [pytest.param("not slow", marks=pytest.mark.ci), pytest.param("slow", marks=pytest.mark.slow)],
)
def test_on_four_virtual_devices(which):
    """The number of devices is fixed when JAX starts, so these tests get a process of their own."""
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-m",
            which,
            "tests/train/four_devices.py",
        ],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
