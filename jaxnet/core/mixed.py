"""Mixed precision: parameters and sums in float32, products in bfloat16."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnet.core.container import StandIn
from jaxnet.core.layer import (
    Layer,
    Mode,
    Params,
    require_layer,
    run_backward_mixed,
    run_forward_mixed,
)
from jaxnet.core.trees import Tree, widen_floats


@dataclass(frozen=True)
class Mixed(StandIn):
    """`plain` with `mode.dtype` set, by which each layer's `mixed_operands` are chosen."""

    dtype: str

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        x, mode = self._entered(x, mode)
        y, saved, casts = run_forward_mixed(self.plain, params, x, mode)
        return widen_floats(y), (x, saved, casts)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        x, saved, casts = saved
        return run_backward_mixed(self.plain, params, x, saved, casts, dy)

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        return params, x

    def plain_call(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree, Mode]:
        """What the plain layer gets, when this one gets these."""
        x, mode = self._entered(x, mode)
        if mode.dtype:
            params, x = self.plain.mixed_operands(params, x, mode)
        return params, x, mode

    def next_state(self, state: Tree, saved: Any) -> Tree:
        return self.plain.next_state(state, saved[1])

    def check_input(self, x: Tree) -> None:
        self.plain.check_input(x)

    def cannot_learn_from(self, x: Tree) -> str | None:
        return self.plain.cannot_learn_from(x)  # type: ignore[no-any-return]

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        return replace(self, plain=self.plain.with_children(children))

    def replace(self, **swaps: Layer) -> Self:
        """The same mixed network, with the named children swapped."""
        return replace(self, plain=self.plain.replace(**swaps))

    def _entered(self, x: Tree, mode: Mode) -> tuple[Tree, Mode]:
        if self.dtype == "float32":
            return widen_floats(x), replace(mode, dtype=None)
        return x, replace(mode, dtype=self.dtype)


def mixed(net: Layer, dtype: DTypeLike = "bfloat16") -> Mixed:
    """`net` with its products in bfloat16, and the same float32 parameters, state and output.

    Sums, the norms' statistics, recurrent state and probabilities stay in float32. Inside a mixed
    network, `mixed(part, "float32")` keeps a part in full precision.
    """
    require_layer("mixed: net", net)
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in ("bfloat16", "float32"):
        why = "; its gradients underflow without loss scaling, which jaxnet does not do"
        raise ValueError(
            f"mixed: dtype is {name}, expected bfloat16 or float32{why * (name == 'float16')}"
        )
    return Mixed(net.plain if isinstance(net, Mixed) else net, name)
