"""An LSTM with as little as possible inside its loops.

The input's share of the gates is one product before the forward loop, and the gradients for the
weights and the input are products after the backward loop. Only h·u and its transpose remain.
After an embedding e of few tokens, e[x]·w = (e·w)[x], which makes the first products small too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Mode, Params
from jaxnet.core.trees import Tree, is_inexact, times, widen, widen_floats
from jaxnet.fast.apart import transposed
from jaxnet.layers.dense import rows
from jaxnet.layers.recurrent import lstm_gates_backward, time_first
from jaxnet.layers.sequences import Embedding, mask_for, masked

UNROLLED = 16
"""Steps in one turn of a loop on a GPU, where a turn costs more than a step's arithmetic."""


@dataclass(frozen=True)
class HoistedLstm(StandIn):
    """The twin of an `Lstm`. With an `embedding`, its input is that layer's `(params, tokens)`."""

    embedding: Embedding | None = None
    on_gpu: bool = False

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Array, Any]:
        dtype = jnp.result_type(*filter(is_inexact, jax.tree.leaves((params, x))))
        params, x = widen_floats((params, x))
        # `inputs` is the embedding's whole table, or else x with the time axis first.
        inputs, tokens = x[0]["w"] if self.embedding else time_first(x), None
        inputs, w, u = mode.narrow((inputs, params["w"], params["u"]))
        zs = (times(rows(inputs), w) + params["b"][None]).reshape(*inputs.shape[:-1], -1)
        if self.embedding:
            zs, tokens = self.embedding.forward({"w": zs}, x[1].T, mode)

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (h, c), (z, real) = carry, inputs
            gates = _activated(z + times(h, u))
            i, f, g, o = jnp.split(gates, 4, -1)
            t = jnp.tanh(c_next := f * c + i * g)
            kept = mode.narrow(h), gates, c, t
            return masked(real, (o * t, c_next), carry), (masked(real, o * t), *kept)

        zeros = jnp.zeros((zs.shape[1], self.features), jnp.result_type(zs, params["u"]))
        mask = time_first(mask_for(self, time_first(zs), mode))
        _, (ys, *kept) = self._scan(step, (zeros, zeros), (zs, mask), self.reverse)
        return time_first(ys).astype(dtype), (inputs, w, u, tokens, mask, *kept)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Tree]:
        inputs, w, u, tokens, mask, hs, *kept = saved
        turned = jnp.matrix_transpose if self.on_gpu else transposed
        back = turned(u)

        def step(carry: Any, inputs: Any) -> tuple[Any, Array]:
            (dh, dc), (dy, gates, c, t, real) = carry, inputs
            parts = *jnp.split(gates, 4, -1), c, t
            dz, dc = lstm_gates_backward(parts, *masked(real, (dh + dy, dc)))
            return masked(real, (times(dz, back).astype(dh.dtype), dc), carry), dz

        zeros, steps = jnp.zeros_like(kept[1][0]), (time_first(widen(dy)), *kept, mask)
        _, dzs = self._scan(step, (zeros, zeros), steps, not self.reverse)
        du = times(turned(rows(hs)), rows(dzs))
        if self.embedding:
            table = {"w": jnp.zeros((len(inputs), dzs.shape[-1]), dzs.dtype)}
            dzs = self.embedding.backward(table, tokens, dzs)[0]["w"]
        dw, db = times(rows(inputs), rows(dzs), "ni,no->io"), rows(dzs).sum(0)
        dinputs = times(rows(dzs), w, "no,io->ni").reshape(inputs.shape)
        dx = ({"w": dinputs}, None) if self.embedding else time_first(dinputs)
        return {"w": dw, "u": du, "b": db}, dx

    def _scan(self, step: Callable[..., Any], carry: Tree, steps: Tree, reverse: bool) -> Any:
        return lax.scan(step, carry, steps, reverse=reverse, unroll=UNROLLED if self.on_gpu else 1)


def _activated(z: Array) -> Array:
    """The four gates side by side. σ by way of tanh would take one pass, but lose a shut gate."""
    ends = z.shape[1] // 2, 3 * z.shape[1] // 4
    i_and_f, g, o = jnp.split(z, ends, 1)
    return jnp.concatenate([lax.logistic(i_and_f), jnp.tanh(g), lax.logistic(o)], 1)
