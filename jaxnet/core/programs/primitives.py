"""What is known of each of JAX's primitives.

A primitive that holds code, and that this table does not know, is taken for a hand-written rule.
So where JAX has changed, a check distrusts more, and never less.
"""

import functools
import sys
from enum import Flag, auto
from typing import Any, TypeAlias

import jax
from jax.extend import core
from jax.extend.core import primitives as p

Jaxpr: TypeAlias = Any
"""A jaxpr, with or without its constants. JAX 0.10 has a class for each, and 0.12 has one."""

Equation: TypeAlias = Any


class Trait(Flag):
    """One fact about a primitive."""

    CALL = auto()  # it runs its one program on its operands
    PLAIN_CALL = auto()  # and changes nothing about how that program is transformed
    RULE = auto()  # its derivative is one that somebody supplied
    HOLDS_CODE = auto()  # in any other way, as a loop does
    PYTHON = auto()  # its value is defined by Python code, which may be traced
    RAW_BUFFERS = auto()  # it hands its operands to code that may read them as one dtype only
    KERNEL = auto()
    SHARD_MAP = auto()
    MAKES_REF = auto()
    FREEZES_REF = auto()
    MOVES = auto()  # it leaves the values as they are
    REARRANGES = auto()  # it gives the same values in another shape or dtype
    SUMS = auto()  # it adds, subtracts or picks among its operands' entries
    SCALES = auto()  # it is linear in one operand while the others are fixed
    COMMUTES = auto()
    COMPARES = auto()
    ROUNDS = auto()  # to whole numbers
    READS_BITS = auto()
    RANDOM = auto()
    MIXES = auto()  # its result may be shaped like an operand, though each entry draws on many


_PLAIN_CALL = Trait.CALL | Trait.PLAIN_CALL

_TABLE: list[tuple[Trait, list[Any]]] = [
    # A primitive is given by name only if `jax.extend` does not export it.
    (_PLAIN_CALL, [p.jit_p, p.remat_p, p.closed_call_p, "call", "eval_jaxpr"]),
    (Trait.CALL, ["custom_vmap_call", "custom_partitioning"]),
    (Trait.CALL | Trait.RULE, [p.custom_jvp_call_p, p.custom_vjp_call_p, "linear_call"]),
    (Trait.RULE | Trait.MIXES, [p.linear_solve_p]),
    (Trait.PYTHON | Trait.RULE, ["call_hi_primitive"]),
    (Trait.HOLDS_CODE, [p.cond_p, p.while_p, p.scan_p, p.reduce_p, p.reduce_window_p]),
    (Trait.HOLDS_CODE, [p.scatter_add_p, p.scatter_mul_p, p.scatter_min_p, p.scatter_max_p]),
    (Trait.HOLDS_CODE, [p.scatter_p, "scatter-sub", p.select_and_scatter_p, p.custom_lin_p]),
    (Trait.HOLDS_CODE, ["composite", "remat_opt", "run_scoped", "run_state"]),
    (Trait.HOLDS_CODE, ["debug_callback", "debug_print", "inspect_sharding"]),
    (Trait.SHARD_MAP, ["shard_map"]),
    (Trait.KERNEL | Trait.MIXES, ["pallas_call"]),
    (Trait.RAW_BUFFERS, ["pure_callback", "io_callback", "buffer_callback", "ffi_call"]),
    (Trait.MAKES_REF, ["new_ref"]),
    (Trait.FREEZES_REF, ["freeze"]),
    (Trait.MOVES, [p.copy_p, p.device_put_p, p.name_p, p.sharding_constraint_p, "reshard"]),
    (Trait.REARRANGES, [p.reshape_p, p.squeeze_p, p.broadcast_in_dim_p, p.transpose_p, p.slice_p]),
    (Trait.REARRANGES, [p.convert_element_type_p, p.stop_gradient_p]),
    (Trait.SUMS, [p.add_p, p.sub_p, p.neg_p, p.reduce_sum_p, p.select_n_p]),
    (Trait.SCALES, [p.mul_p, p.div_p, p.dot_general_p]),
    (Trait.COMMUTES, [p.add_p, p.mul_p, p.and_p, p.or_p]),
    (Trait.COMMUTES | Trait.COMPARES, [p.eq_p, p.ne_p]),
    (Trait.COMPARES, [p.lt_p, p.le_p, p.gt_p, p.ge_p, p.max_p, p.min_p, p.clamp_p]),
    (Trait.ROUNDS, [p.floor_p, p.ceil_p, p.round_p, p.rem_p]),
    (Trait.READS_BITS, [p.bitcast_convert_type_p, p.nextafter_p]),
    (Trait.RANDOM, [p.random_bits_p, p.random_split_p, p.random_fold_in_p, p.random_gamma_p]),
    (Trait.MIXES, [p.dot_general_p, p.conv_general_dilated_p, p.fft_p, p.cumlogsumexp_p]),
    (Trait.MIXES, [p.cumsum_p, p.cumprod_p, p.cummax_p, p.cummin_p, p.reduce_window_sum_p]),
    (Trait.MIXES, [p.reduce_window_max_p, p.reduce_window_min_p, p.reduce_window_p]),
    (Trait.MIXES, [p.eig_p, p.eigh_p, p.svd_p, p.cholesky_p, p.qr_p, p.lu_p]),
    (Trait.MIXES, [p.triangular_solve_p, p.tridiagonal_p, p.tridiagonal_solve_p]),
]

_HIJAX_CALLS = ("RematTraced", "Scan3")
"""`checkpoint` and `scan` under `jax_remat3` and `jax_scan3`. Other hijax objects bring rules."""


def has(equation: Equation, traits: Trait) -> bool:
    """Whether an equation has any of these traits."""
    found = _listed(equation.primitive)
    if found is None:
        return Trait.RULE in traits and _holds_code(equation)
    if Trait.PYTHON in found and type(hijax_of(equation)).__name__ in _HIJAX_CALLS:
        found = Trait.PYTHON
    return bool(found & traits)


def programs_of(equation: Equation) -> list[Jaxpr]:
    """The programs among an equation's parameters, with their constants."""
    groups = (item if isinstance(item, tuple) else (item,) for item in equation.params.values())
    return [item for group in groups for item in group if is_jaxpr(item)]


def hijax_of(equation: Equation) -> Any:
    """The hijax object that an equation calls, or None."""
    return equation.params.get("_prim")


def is_jaxpr(item: object) -> bool:
    """Whether this is a jaxpr of either class."""
    return isinstance(item, core.Jaxpr | core.ClosedJaxpr)


def is_ref(aval: Any) -> bool:
    """Whether this is the type of a mutable array."""
    return isinstance(aval, jax.ref.AbstractRef)


@functools.lru_cache(maxsize=1024)
def _listed(primitive: Any) -> Trait | None:
    """A primitive from outside JAX brings its own rules, whatever it is called."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    if not any(value is primitive for module in (p, *modules) for value in vars(module).values()):
        return Trait.PYTHON | Trait.RULE
    rows = [traits for traits, listed in _TABLE if primitive in listed or primitive.name in listed]
    return functools.reduce(Trait.__or__, rows) if rows else None


def _holds_code(equation: Equation) -> bool:
    plain = type, jax.sharding.Mesh  # a mesh is callable as a decorator
    functions = (callable(a) and not isinstance(a, plain) for a in equation.params.values())
    return any(functions) or bool(programs_of(equation))
