"""What jaxnet assumes of JAX's insides lies in one folder, and a change never gives a false ok."""

import re
import sys
from pathlib import Path

import jax
import jax.experimental.buffer_callback
import jax.experimental.custom_partitioning
import jax.experimental.pallas
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive

import jaxnet as jn
from jaxnet.core.programs import primitives
from tests.check.rules import normal, with_rule


@pytest.fixture
def afresh():
    primitives._listed.cache_clear()
    yield
    primitives._listed.cache_clear()


def test_every_name_in_the_table_is_one_of_jaxs():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    names = {a.name for m in modules for a in list(vars(m).values()) if isinstance(a, Primitive)}
    listed = {name for _, row in primitives._TABLE for name in row if isinstance(name, str)}
    assert listed - names <= {"call"}  # jax 0.12 has merged it with another


def too_steep(x):
    return with_rule(jnp.sin, lambda g, x: (2 * g * jnp.cos(x),))(x)


def linear(x):
    return jax.custom_derivatives.linear_call(lambda _, x: 2 * x, lambda _, g: 3 * g, (), x)


def mapped(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")
    return jax.shard_map(too_steep, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


@pytest.mark.parametrize("f", [too_steep, linear, mapped])
@pytest.mark.parametrize("check", [jn.audit, jn.check_vjp])
def test_a_renamed_primitive_hides_no_wrong_rule(f, check, monkeypatch, afresh):
    x = normal(3)
    monkeypatch.setattr(jax.make_jaxpr(f)(x).eqns[-1].primitive, "name", "renamed")
    assert check(lambda x: f(x) + jax.nn.softplus(x), x, raises=False).verdict == "wrong"


def test_no_other_folder_reads_a_primitives_name_or_an_equations_parameters():
    package = Path(jn.__file__).parent
    insides = re.compile(r"primitive\.name|(equation|rule|loop|\be)\.params|source_info|debug_info")
    others = [path for path in package.rglob("*.py") if path.parent != package / "core/programs"]
    assert [path.name for path in others if insides.search(path.read_text())] == []
