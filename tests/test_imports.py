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


MAY_IMPORT = {
    "core": set(),
    "layers": {"core"},
    "fast": {"core", "layers"},
    "objective": {"core", "fast"},
    "octave": {"core", "layers"},
    "check": {"core", "objective"},
    "train": {"core", "fast", "objective", "check"},
}


def imports():
    """The modules of jaxnet that each of its modules imports, anywhere in the file."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("jaxnet/**/*.py")
    }

    def named(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            return [name if name in files else node.module for name in inner]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_text())) for name in named(node)}
        & files.keys()
        for module, path in files.items()
    }


def test_packages_import_only_those_before_them():
    def package(module):
        return module.partition(".")[2].partition(".")[0]

    needs = imports()
    assert "jaxnet.core.layer" in needs["jaxnet.layers.dense"]
    assert [
        (module, name)
        for module in needs.keys() - {"jaxnet"}
        for name in needs[module]
        if package(name) not in {package(module), *MAY_IMPORT[package(module)]}
    ] == []


def test_no_modules_import_each_other():
    TopologicalSorter(imports()).prepare()  # raises on a cycle
