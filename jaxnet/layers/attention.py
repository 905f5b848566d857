"""Self-attention, as a chain of a projection, the attending itself and another projection."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.chain import Chain, Children
from jaxnet.core.layer import Layer, LayerError, Mode, Params, checked
from jaxnet.core.trees import times, widen
from jaxnet.core.validate import require_count, require_number
from jaxnet.layers.dense import Dense
from jaxnet.layers.initializers import LECUN_UNIFORM, Initializer
from jaxnet.layers.sequences import SequenceLayer, mask_for, masked, places


@dataclass(frozen=True)
class Attention(SequenceLayer, Chain):
    """Multi-head self-attention: y = out(attend(qkv(x))), and zeros at padding.

    For d features, `qkv`'s `w` is `(d, 3d)`, with columns in the order q, k, v and the heads side
    by side within each. With fewer `kv_heads`, k and v are narrower.

    Attributes:
        heads: How many heads share the d features.
        causal: Whether a place attends only to itself and those before it.
        bias: Whether the two projections have biases.
        kv_heads: How many heads of keys and values, each for a group of neighbouring query heads.
        rotary: Whether to turn queries and keys by their places. See `Rotary`.
        rotary_base: The base of the rotary frequencies.
        dropout: The rate at which attention weights are dropped in training.
        w_init: The initialiser of `qkv`'s weights.
        out_init: The initialiser of `out`'s weights.
    """

    children: Children = field(init=False, repr=False)
    heads: int
    _: KW_ONLY
    causal: bool = False
    bias: bool = True
    kv_heads: int | None = None
    rotary: bool = False
    rotary_base: float = 10_000.0
    dropout: float = 0.0
    w_init: Initializer = LECUN_UNIFORM
    out_init: Initializer = LECUN_UNIFORM

    def __post_init__(self) -> None:
        heads, groups = self.heads, self.heads if self.kv_heads is None else self.kv_heads
        require_count("Attention: heads", heads)
        require_count("Attention: kv_heads", groups)
        require_number("Attention: rotary_base", self.rotary_base, least=1)
        require_number("Attention: dropout", self.dropout, least=0)
        if heads % groups:
            raise LayerError(self, f"kv_heads is {groups}, expected a divisor of {heads} heads")
        if self.dropout >= 1:
            raise LayerError(self, f"dropout is {self.dropout!r}, expected less than 1")
        rotary = [("rotary", Rotary(heads, groups, float(self.rotary_base)))] if self.rotary else []
        children = (
            ("qkv", Projection(heads + 2 * groups, heads, bias=self.bias, w_init=self.w_init)),
            *rotary,
            ("attend", Attend(heads, groups, self.causal, float(self.dropout))),
            ("out", Projection(heads, heads, bias=self.bias, w_init=self.out_init)),
        )
        object.__setattr__(self, "children", children)

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        if x.shape[-1] % (step := self.heads * (1 + bool(self.rotary))):
            why = f"{self.heads} heads" + " of an even size, for rotary" * bool(self.rotary)
            raise LayerError(
                self, f"the input has {x.shape[-1]} features, expected a multiple of {step}: {why}"
            )

    def check_params(self, params: Params, x: Array) -> None:
        Chain.check_params(self, params, x)

    def init(self, key: Array, x: Array) -> Params:
        return super().init(key, checked(self, x))

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        mask = mask_for(self, x, mode)
        y, saved = super().forward(params, x, mode)
        return masked(mask, y), (saved, mask)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        saved, mask = saved
        return super().backward(params, saved, masked(mask, dy))


@dataclass(frozen=True)
class Attend(Layer):
    """y = p·v with p = softmax(s) and s = q·kᵀ / √size, in each head. The input is q, k, v joined.

    So dv = pᵀ·dy and dp = dy·vᵀ. Softmax's rule gives ds = p ⊙ (dp − Σⱼ dpⱼ·pⱼ), and then
    dq = ds·k / √size and dk = dsᵀ·q / √size. A key that a query may not see has p = 0, and so
    ds = 0. A query that sees no key gives zeros. Dropout multiplies p, and so dp, by its mask.
    """

    heads: int
    kv_heads: int
    causal: bool
    dropout: float

    # Axes: b examples, g groups, h heads in a group, i queries, j keys, f features of a head.

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        (q, k, v), length = self.split(mode.narrow(widen(x))), x.shape[1]
        s = times(q, k, "bighf,bjgf->bghij") * q.shape[-1] ** -0.5
        seen = jnp.tri(length, dtype=bool) if self.causal else jnp.ones((length, length), bool)
        seen = seen[None, None, None]
        if (mask := mask_for(self, x, mode)) is not None:
            seen &= mask[:, None, None, :, None] & mask[:, None, None, None, :]
        powers, total = softmax_parts(jnp.where(seen, s, -jnp.inf))
        p, keep = powers / total, self.keep(self.row_keys(q, mode), length, s.dtype)
        y = jnp.moveaxis(times(p * keep, v, "bghij,bjgf->bghif"), 3, 1)
        return y.reshape(len(x), length, -1).astype(x.dtype), (q, k, v, p, keep)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        q, k, v, p, keep = saved
        dy = dy.astype(q.dtype).reshape(q.shape)
        dv = times(p * keep, dy, "bghij,bighf->bjgf")
        dp = times(dy, v, "bighf,bjgf->bghij") * keep
        # Rounding leaves a trace of the mean, which large keys would magnify. So take it out twice.
        dp -= (dp * p).sum(-1, keepdims=True)
        ds = p * (dp - (dp * p).sum(-1, keepdims=True)) * q.shape[-1] ** -0.5
        dq = times(ds, k, "bghij,bjgf->bighf")
        dk = times(ds, q, "bghij,bighf->bjgf")
        return {}, self.join(dq, dk, dv)

    def split(self, x: Array) -> tuple[Array, Array, Array]:
        """q with the axes `bighf`, and k and v with the axes `bjgf`."""
        x = x.reshape(*x.shape[:2], self.heads + 2 * self.kv_heads, -1)
        q, k, v = jnp.split(x, [self.heads, self.heads + self.kv_heads], 2)
        return q.reshape(*k.shape[:3], -1, k.shape[3]), k, v

    def join(self, *parts: Array) -> Array:
        """The inverse of `split`."""
        return jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], -1)

    def row_keys(self, q: Array, mode: Mode) -> Array | None:
        """A key for each row of p, so that a part of the dropout mask can be drawn on its own."""
        if not (mode.train and self.dropout):
            return None
        if mode.key is None:
            raise LayerError(
                self, "the mode has no key, expected Mode(key=..., train=True) to draw a mask"
            )
        # The rows need one entry each, and a key from `PRNGKey` is an array of plain integers.
        key = jax.random.wrap_key_data(mode.key) if mode.key.dtype == jnp.uint32 else mode.key
        return jax.random.split(key, (len(q), *q.shape[2:4], q.shape[1]))

    def keep(self, row_keys: Array | None, length: int, dtype: Any) -> Array | float:
        """Dropout's factor for each weight in these rows: 0, or 1 / (1 − rate)."""
        if row_keys is None:
            return 1.0
        # Always float32, so that a key gives one mask whatever the precision.
        draws = jax.vmap(partial(jax.random.uniform, shape=(length,), dtype=jnp.float32))
        kept = draws(row_keys.ravel()).reshape(*row_keys.shape, length) >= self.dropout
        return kept.astype(dtype) / (1 - self.dropout)


def softmax_parts(s: Array) -> tuple[Array, Array]:
    """e^(s − top) and its total, along the last axis. A row of −∞ gives zeros and 1."""
    top = s.max(-1, keepdims=True)
    top = jnp.where(top == -jnp.inf, 0, top)
    powers = jnp.exp(s - top)
    total = powers.sum(-1, keepdims=True)
    return powers, jnp.where(total == 0, 1, total)


@dataclass(frozen=True)
class Rotary(Layer):
    """Turns each query and key by its place, so that q·k depends on how far apart they are.

    In a head of 2n features, the pair (f, f + n) turns by the angle place·base^(−f/n). A
    rotation's transpose is its inverse, so dx is dy turned back. The input is q, k, v joined.
    """

    heads: int
    kv_heads: int
    base: float

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        where = places(self, x, mode)
        return self._turned(x, where), where

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, self._turned(dy, -saved)

    def _turned(self, x: Array, where: Array) -> Array:
        heads = x.reshape(*x.shape[:2], self.heads + 2 * self.kv_heads, -1)
        qk, v = jnp.split(heads, [self.heads + self.kv_heads], 2)
        a, b = jnp.split(widen(qk), 2, -1)
        frequencies = self.base ** (-jnp.arange(a.shape[-1], dtype=a.dtype) / a.shape[-1])
        angles = where[..., None, None] * frequencies[None, None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        qk = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        return jnp.concatenate([qk.astype(x.dtype), v], 2).reshape(x.shape)


@dataclass(frozen=True)
class Projection(Dense):
    """A dense layer that gives `heads_out` heads, of the size of its input's `heads_in` heads."""

    features: int = field(default=1, init=False, repr=False)
    heads_out: int
    heads_in: int

    def width(self, x: Array) -> int:
        return self.heads_out * (x.shape[-1] // self.heads_in)
