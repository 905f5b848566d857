"""Imports change no setting, load no extra, and run one way."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent

PROGRAM = """
import os, sys
import chex, jax, optax
before = dict(os.environ), dict(jax.config.values)
import jaxnet
assert (dict(os.environ), dict(jax.config.values)) == before
assert not {"matplotlib", "pooch", "sklearn", "torch", "flax", "IPython"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""


def test_importing_has_no_side_effects():
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, check=True)


def test_imports_run_one_way():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("jaxnet/**/[a-z]*.py")
    }
    needs = {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if name in files
        }
        for module, path in files.items()
    }
    for module in TopologicalSorter(needs).static_order():  # raises on a cycle
        needs[module] |= {name for direct in needs[module] for name in needs[direct]}
        if module.startswith(("jaxnet.train.", "jaxnet.check.")):
            assert not [name for name in needs[module] if name.startswith("jaxnet.layers.")]
    assert "jaxnet.core.layer" in needs["jaxnet.train.fit"]
