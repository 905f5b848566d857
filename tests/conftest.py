import os

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """On jax 0.10, the short tests use XLA's older and quicker code generator. The long do not."""
    # On a GPU, the first worker would take three quarters of the memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.__version_info__ < (0, 11) and "not ci" in config.option.markexpr:
        os.environ["XLA_FLAGS"] = (
            os.getenv("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
        )


@pytest.fixture
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
