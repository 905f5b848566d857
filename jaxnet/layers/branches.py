"""Layers side by side. Each gets the same x, so their gradients for it add up."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.chain import Chain, Group, links, named
from jaxnet.core.layer import Layer, LayerError, Mode, Output, Params
from jaxnet.core.trees import Tree, mismatch, widen_floats


@dataclass(frozen=True, init=False)
class _Branches(Group):
    """Children that are named as those of `chain` are. An empty `chain()` is the identity."""

    def __init__(self, *branches: Layer | tuple[str, Layer]) -> None:
        super().__init__(named(type(self).__name__, branches))
        if not branches:
            raise LayerError(self, "there are no branches, expected at least one layer")

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        return params, widen_floats(x)  # so that the branches' gradients add up in float32

    def _forward(self, params: Params, x: Tree, mode: Mode) -> tuple[dict[str, Tree], Any]:
        """Each branch's output and what it saved, by name."""
        ys, saved = {}, {}
        for name, _ in self.children:
            ys[name], saved[name] = self.forward_child(name, params, x, mode)
        return ys, saved

    def _backward(self, params: Params, saved: Any, dys: list[Tree]) -> tuple[Params, Tree]:
        """The gradients, given one for each branch's output."""
        dparams, dxs = {}, {}
        for (name, _), dy in zip(self.children, dys, strict=True):
            dparams[name], dxs[name] = self.backward_child(name, params, saved[name], dy)
        return {name: dparams.get(name, params[name]) for name in params}, _sum(self, dxs)


@dataclass(frozen=True, init=False)
class Sum(_Branches):
    """y = Σₖ fₖ(x), so every branch gets the whole of dy."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        ys, saved = self._forward(params, x, mode)
        return _sum(self, widen_floats(ys) if mode.dtype else ys), saved

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        return self._backward(params, saved, [dy] * len(self.children))


@dataclass(frozen=True, init=False)
class Product(_Branches):
    """y = Πₖ fₖ(x), entry by entry, so each branch gets dy times the others' outputs."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        ys, saved = self._forward(params, x, mode)
        return _combined(self, ys, jnp.multiply, "multiplied with"), (saved, list(ys.values()))

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        saved, ys = saved
        others = [(dy, *ys[:k], *ys[k + 1 :]) for k in range(len(ys))]
        return self._backward(params, saved, [_reduced(jnp.multiply, trees) for trees in others])


@dataclass(frozen=True, init=False)
class Concatenate(_Branches):
    """y = the branches' outputs joined on the last axis, so each gets its own columns of dy."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Array, Any]:
        ys, saved = self._forward(params, x, mode)
        if len({y.shape[:-1] for y in ys.values()}) > 1:
            shapes = ", ".join(f"{name} gives {y.shape}" for name, y in ys.items())
            raise LayerError(self, f"{shapes}, expected shapes that differ in the last axis alone")
        ends = list(accumulate(y.shape[-1] for y in ys.values()))
        return jnp.concatenate(list(ys.values()), -1), (saved, ends)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Tree]:
        saved, ends = saved
        return self._backward(params, saved, jnp.split(dy, ends[:-1], -1))


@dataclass(frozen=True, init=False)
class Residual(Chain):
    """y = x + f(x), so dx = dy + f's own dx.

    It is `Sum(chain(), f)`, with the layers in f as its own children: `Residual(Dense(8))` has
    the child `dense_0`.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__(links("Residual", layer))

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        return params, widen_floats(x)  # or a small f(x) would round away

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        y, saved = super().forward(params, x, mode)
        return _sum(self, {"x": x, "f(x)": y}), saved

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        dparams, dx = super().backward(params, saved, dy)
        return dparams, _sum(self, {"dy": dy, "dx": dx})

    def gives(self, given: Output) -> Output:
        return "scores"


def _sum(layer: Layer, terms: dict[str, Tree]) -> Tree:
    return _combined(layer, terms, jnp.add, "added to")


def _combined(layer: Layer, terms: dict[str, Tree], by: Callable[..., Array], verb: str) -> Tree:
    """The sum or the product of some named trees, which must not broadcast."""
    (first, like), *others = terms.items()
    for name, term in others:
        if problem := mismatch(name, term, like):
            raise LayerError(layer, f"{problem} like the {first} that it is {verb}")
    return _reduced(by, terms.values())


def _reduced(by: Callable[..., Array], trees: Iterable[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: reduce(by, leaves), *trees)
