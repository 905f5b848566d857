"""Recurrence: backpropagation through time for any cell, and the two usual cells."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.container import Container
from jaxnet.core.layer import (
    Layer,
    LayerError,
    Mode,
    Params,
    checked,
    parameter_dtype,
    require_layer,
)
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import Tree, cast_like, is_inexact, mismatch, times, widen, widen_floats
from jaxnet.core.validate import require_count
from jaxnet.layers.initializers import filled, symmetric_uniform, two_keys
from jaxnet.layers.sequences import SequenceLayer, mask_for, masked


@dataclass(frozen=True)
class Recurrent(SequenceLayer, Container):
    """hₜ, yₜ = cell(hₜ₋₁, xₜ) along the sequence, from h = 0. The output is every y.

    Backwards, the cell's rule turns dhₜ and dyₜ into dhₜ₋₁ and dxₜ, from dh = 0 at the end. Every
    step uses the same parameters, so their gradient is the sum over the steps. At padding h
    passes unchanged, and so does dh, and y is zero. The parameters are the cell's own.

    Attributes:
        cell: Any layer that takes the pair `(h, x)` and gives the pair `(h, y)`.
        hidden: The width of h, or a tuple of widths if h is a tuple. It defaults to the cell's
            `features`, or if it has none, to the width of x.
        reverse: Whether to run from the last place to the first.
    """

    cell: Layer
    _: KW_ONLY
    hidden: int | tuple[int, ...] | None = None
    reverse: bool = False

    def __post_init__(self) -> None:
        require_layer("Recurrent: cell", self.cell)
        for width in jax.tree.leaves(self.hidden):
            require_count("Recurrent: hidden", width)

    def check_params(self, params: Params, x: Array) -> None:
        """They are the cell's to check."""

    def init(self, key: Array, x: Array) -> Params:
        x = checked(self, x)
        first = Jitted(lambda x: x[:, 0], quick=True)(x)
        return self.init_child("cell", key, (self._start({}, x), first))

    def init_state(self, params: Params) -> Tree:
        return super().init_state({"cell": params})

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Tree, Any]:
        def step(h: Tree, inputs: Any) -> tuple[Tree, Any]:
            t, x, real = inputs
            mode_t = replace(mode.at(t), mask=None)
            output, call = self.forward_child("cell", {"cell": params}, (h, x), mode_t)
            new, y = self._opened(output, h)
            return masked(real, cast_like(new, h), h), (masked(real, y), call)

        dtype = jnp.result_type(x, *jax.tree.leaves(params))
        params, x = widen_floats((params, x))  # rounding would pile up over the steps
        start, (xs, mask) = self._start(params, x), time_first((x, mask_for(self, x, mode)))
        steps = jnp.arange(len(xs)), xs, mask
        _, (ys, calls) = lax.scan(step, start, steps, reverse=self.reverse)
        ys = jax.tree.map(lambda y: y.astype(dtype) if is_inexact(y) else y, ys)
        return time_first(ys), (calls, start, mask)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Array]:
        def step(carry: Any, inputs: Any) -> tuple[Any, Array]:
            (dh, total), (call, dy, real) = carry, inputs
            doutput = masked(real, (dh, dy))
            dparams, (before, dx) = self.backward_child("cell", {"cell": params}, call, doutput)
            return (masked(real, before, dh), jax.tree.map(jnp.add, total, dparams)), dx

        (calls, zeros, mask), (params, dy) = saved, widen_floats((params, dy))
        total = jax.tree.map(lambda leaf: widen(jnp.zeros_like(leaf)), params)
        steps = calls, time_first(dy), mask
        (_, dparams), dxs = lax.scan(step, (zeros, total), steps, reverse=not self.reverse)
        return dparams, time_first(dxs)

    def _start(self, params: Params, x: Array) -> Tree:
        """The first h, which is zeros."""
        widths = self.hidden or getattr(self.cell, "features", x.shape[-1])
        dtype = jnp.result_type(x, *jax.tree.leaves(params))
        return jax.tree.map(lambda width: filled(0, (len(x), width), dtype), widths)

    def _opened(self, output: Tree, h: Tree) -> tuple[Tree, Tree]:
        if not isinstance(output, tuple) or len(output) != 2:
            raise LayerError(self, "the cell's output is no pair, expected (h, y)")
        if problem := mismatch("h", output[0], h):
            raise LayerError(self, f"the cell's {problem} as it came in; set hidden= to its width")
        return output


def time_first(tree: Tree) -> Tree:
    """From the batch axis first to the time axis first, or back."""
    return jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), tree)


@dataclass(frozen=True)
class _GatedCell(Layer):
    """A cell whose gates are blocks of columns in x·w + b and h·u."""

    features: int

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        return params | mode.narrow({name: params[name] for name in "wu" if name in params}), x

    def _init(self, key: Array, x: Array, gates: int) -> Params:
        (w_key, u_key), dtype = two_keys(key), parameter_dtype(x)
        draw, width = symmetric_uniform(self.features**-0.5), gates * self.features
        return {
            "w": draw(w_key, (x.shape[-1], width), dtype),
            "u": draw(u_key, (self.features, width), dtype),
            "b": filled(0, (width,), dtype),
        }


@dataclass(frozen=True)
class LstmCell(_GatedCell):
    """One step of an LSTM, on the pair (h, c).

    With z = x·w + h·u + b in four parts, i = σ(zᵢ), f = σ(z_f), g = tanh(z_g) and o = σ(zₒ). Then
    c′ = f·c + i·g and y = h′ = o·tanh c′. So dc′ gains dh′·o·(1 − tanh² c′), each gate's gradient
    is dc′ or dh′ times the factor beside it, and dz goes back as through a dense layer.
    """

    def init(self, key: Array, x: Tree) -> Params:
        return self._init(key, x[1], gates=4)

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        (h, c), x = x
        z = times(x, params["w"]) + times(h, params["u"]) + params["b"][None]
        i, f, g, o = jnp.split(z, 4, -1)
        i, f, g, o = lax.logistic(i), lax.logistic(f), jnp.tanh(g), lax.logistic(o)
        c_next = f * c + i * g
        t = jnp.tanh(c_next)
        return ((o * t, c_next), o * t), (*mode.narrow((x, h)), (i, f, g, o, c, t))

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        (x, h, gates), ((dh, dc), dy) = saved, dy
        dz, dc = lstm_gates_backward(gates, dh + dy, dc)
        dparams = {"w": times(x.T, dz), "u": times(h.T, dz), "b": dz.sum(0)}
        return dparams, ((times(dz, params["u"].T), dc), times(dz, params["w"].T))


def lstm_gates_backward(gates: tuple[Array, ...], dh: Array, dc: Array) -> tuple[Array, Array]:
    """dz and dc, given the four gates with c and tanh c′, and dh′ and dc′."""
    i, f, g, o, c, t = gates
    dc = dc + dh * o * (1 - t) * (1 + t)
    di, df = dc * g * i * (1 - i), dc * c * f * (1 - f)
    dg, do = dc * i * (1 - g) * (1 + g), dh * t * o * (1 - o)
    return jnp.concatenate([di, df, dg, do], -1), dc * f


@dataclass(frozen=True)
class GruCell(_GatedCell):
    """One step of a GRU.

    With a = x·w + b and e = h·u in three parts each, r = σ(aᵣ + eᵣ), z = σ(a_z + e_z) and
    n = tanh(aₙ + r·(eₙ + bₙ)). Then y = h′ = (1 − z)·n + z·h. So dn = dh′·(1 − z),
    dz = dh′·(h − n), and h gets dh′·z directly as well as its share through e.
    """

    def init(self, key: Array, x: Tree) -> Params:
        params = self._init(key, x[1], gates=3)
        return params | {"b_n": filled(0, (self.features,), params["b"].dtype)}

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        h, x = x
        a_r, a_z, a_n = jnp.split(times(x, params["w"]) + params["b"][None], 3, -1)
        e_r, e_z, e_n = jnp.split(times(h, params["u"]), 3, -1)
        r, z, past = lax.logistic(a_r + e_r), lax.logistic(a_z + e_z), e_n + params["b_n"][None]
        n = jnp.tanh(a_n + r * past)
        h_next = (1 - z) * n + z * h
        return (h_next, h_next), (mode.narrow((x, h)), h, r, z, n, past)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        ((x, h_factor), h, r, z, n, past), dh = saved, dy[0] + dy[1]
        da_n = dh * (1 - z) * (1 - n) * (1 + n)
        da_r, da_z = da_n * past * r * (1 - r), dh * (h - n) * z * (1 - z)
        da, de = (jnp.concatenate([da_r, da_z, last], -1) for last in (da_n, da_n * r))
        dw, du = times(x.T, da), times(h_factor.T, de)
        dparams = {"w": dw, "u": du, "b": da.sum(0), "b_n": (da_n * r).sum(0)}
        return dparams, (dh * z + times(de, params["u"].T), times(da, params["w"].T))


@dataclass(frozen=True)
class Lstm(Recurrent):
    """Every step's h of an LSTM. `w` is `(in, 4h)`, `u` is `(h, 4h)` and `b` is `(4h,)`.

    The gates are in PyTorch's order: i, f, g, o. `LstmCell` has the rules.
    """

    cell: Layer = field(init=False, repr=False)
    hidden: Any = field(init=False, repr=False)
    features: int

    def __post_init__(self) -> None:
        require_count("Lstm: features", self.features)
        vars(self).update(cell=LstmCell(self.features), hidden=(self.features,) * 2)


@dataclass(frozen=True)
class Gru(Recurrent):
    """Every step's h of a GRU. `w` is `(in, 3h)`, `u` `(h, 3h)`, `b` `(3h,)` and `b_n` `(h,)`.

    The gates are in PyTorch's order: r, z, n. `GruCell` has the rules.
    """

    cell: Layer = field(init=False, repr=False)
    hidden: Any = field(init=False, repr=False)
    features: int

    def __post_init__(self) -> None:
        require_count("Gru: features", self.features)
        vars(self).update(cell=GruCell(self.features), hidden=self.features)
