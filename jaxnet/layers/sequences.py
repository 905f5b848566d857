"""Tokens, positions and padding. Sequences have the shape `(batch, length, features)`."""

from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.chain import Chain, links
from jaxnet.core.layer import FloatLayer, Layer, LayerError, Mode, Params, checked, parameter_dtype
from jaxnet.core.trees import Tree, is_array, is_inexact, is_traced, widen
from jaxnet.core.validate import first_false, require_count
from jaxnet.layers.initializers import SMALL_UNIFORM, Initializer


@dataclass(frozen=True)
class Embedding(Layer):
    """y = w[x] for integer tokens x, so row t of dw is the sum of dy wherever x is t.

    `w` has shape `(count, features)`. A token outside it is an error. Under `jit`, where nothing
    can raise, it gives NaN.
    """

    count: int
    features: int
    _: KW_ONLY
    w_init: Initializer = SMALL_UNIFORM

    def __post_init__(self) -> None:
        require_count("Embedding: count", self.count)
        require_count("Embedding: features", self.features)

    def check_input(self, x: Array) -> None:
        if not (is_array(x) and jnp.issubdtype(x.dtype, jnp.integer)):
            came = f"has dtype {x.dtype}" if is_array(x) else f"is a {type(x).__name__}"
            raise LayerError(self, f"the input {came}, expected an array of integer tokens")
        if not is_traced(x):
            tokens = np.asarray(x)
            if not (known := (tokens >= 0) & (tokens < self.count)).all():
                index = first_false(known)
                raise LayerError(
                    self,
                    f"the input holds {tokens[index]} at index {index} of this batch, "
                    f"expected tokens from 0 to {self.count - 1}",
                )

    def init(self, key: Array, x: Array) -> Params:
        checked(self, x)
        return {"w": self.w_init(key, (self.count, self.features), jnp.result_type(float))}

    def mixed_operands(self, params: Params, x: Array, mode: Mode) -> tuple[Params, Array]:
        return params, x

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        tokens = jnp.asarray(x, int)
        return params["w"].at[tokens].get(mode="fill", wrap_negative_indices=False), tokens

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, None]:
        return {"w": widen(jnp.zeros_like(params["w"])).at[saved].add(widen(dy))}, None


class SequenceLayer(FloatLayer):
    """A layer on float sequences."""

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        if x.ndim != 3 or 0 in x.shape[1:]:
            problem = f"the input has shape {x.shape}, expected (batch, length, features)"
            raise LayerError(self, problem)


@dataclass(frozen=True)
class Positions(SequenceLayer):
    """y[i] = x[i] + w[i] at place i, so dx = dy, and dw[i] is the sum of dy[i] over the batch.

    `w` has shape `(length, features)`. Padding takes no place.
    """

    length: int
    _: KW_ONLY
    w_init: Initializer = SMALL_UNIFORM

    def __post_init__(self) -> None:
        require_count("Positions: length", self.length)

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        if x.shape[1] > self.length:
            raise LayerError(self, f"the length is {x.shape[1]}, expected at most {self.length}")

    def init(self, key: Array, x: Array) -> Params:
        x = checked(self, x)
        return {"w": self.w_init(key, (self.length, x.shape[-1]), parameter_dtype(x))}

    def mixed_operands(self, params: Params, x: Array, mode: Mode) -> tuple[Params, Array]:
        return params, x

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        where = places(self, x, mode)
        return x + params["w"][where], where

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        rows = widen(dy).sum(0, keepdims=True) if len(saved) == 1 else widen(dy)
        return {"w": jnp.zeros_like(params["w"], rows.dtype).at[saved].add(rows)}, dy


@dataclass(frozen=True)
class LastPosition(SequenceLayer):
    """y = each sequence's last row that is not padding, so dy goes to that row alone."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        mask = mask_for(self, x, mode)
        after = 0 if mask is None else mask[:, ::-1].argmax(1)  # how much padding ends the row
        last = jnp.arange(len(x)), x.shape[1] - 1 - after
        return x[last], (x, last)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, last = saved
        return {}, jnp.zeros_like(x, dy.dtype).at[last].set(dy)


@dataclass(frozen=True, init=False)
class Padded(Chain):
    """`net` on sequences of unequal lengths, with the mask in `mode.mask` for its layers to read.

    The input is the pair `(x, mask)`, with the mask true where x is not padding. Given a `token`,
    it is x alone, and that token is the padding. Padding is set to zero, so its dx is zero too.
    """

    token: int | None

    def __init__(self, net: Layer, *, token: int | None = None) -> None:
        super().__init__(links("Padded", net))
        if token is not None and (isinstance(token, bool) or not isinstance(token, Integral)):
            raise LayerError(self, f"token is {token!r}, expected an integer")
        object.__setattr__(self, "token", token)

    def check_input(self, x: Tree) -> None:
        if self.token is not None:
            if not is_array(x) or is_inexact(x) or x.ndim != 2:
                raise LayerError(self, f"got {_types(x)}, expected (batch, length) integer tokens")
        elif not (
            isinstance(x, tuple | list)
            and len(x) == 2
            and all(map(is_array, x))
            and not is_inexact(x[1])
            and x[0].ndim >= 2
            and x[1].shape == x[0].shape[:2]
        ):
            raise LayerError(
                self, f"got {_types(x)}, expected (x, mask) with a boolean (batch, length) mask"
            )

    def init(self, key: Array, x: Tree) -> Params:
        return super().init(key, self._opened(checked(self, x))[0])

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        x, mask = self._opened(x)
        y, saved = super().forward(params, x, replace(mode, mask=mask))
        return y, (saved, mask)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        saved, mask = saved
        dparams, dx = super().backward(params, saved, dy)
        return dparams, (masked(mask, dx), None) if self.token is None else None

    def _opened(self, x: Tree) -> tuple[Array, Array]:
        x, mask = (
            (x[0], x[1] != 0) if self.token is None else (x, jnp.asarray(x, int) != self.token)
        )
        return masked(mask, x), mask


def mask_for(layer: Layer, x: Array, mode: Mode) -> Array | None:
    """Which places of `x` are not padding, or None if all are."""
    if mode.mask is not None and mode.mask.shape != x.shape[:2]:
        raise LayerError(layer, f"the mask has shape {mode.mask.shape}, expected {x.shape[:2]}")
    return None if mode.mask is None else jnp.asarray(mode.mask, bool)


def masked(mask: Array | None, kept: Tree, other: Tree = None) -> Tree:
    """`kept` where the mask, which spans the leading axes, is true, and else `other` or zeros."""
    if mask is None:
        return kept
    other = jax.tree.map(jnp.zeros_like, kept) if other is None else other
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b), kept, other
    )


def places(layer: Layer, x: Array, mode: Mode) -> Array:
    """Each row's place in its sequence, not counting padding. Without a mask, the batch is 1."""
    mask = mask_for(layer, x, mode)
    return jnp.arange(x.shape[1])[None] if mask is None else jnp.maximum(mask.cumsum(1) - 1, 0)


def _types(x: Tree) -> Tree:
    return jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}" if is_array(a) else type(a), x)
