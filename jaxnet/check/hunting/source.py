"""Arguments as source text, to paste into a regression test."""

from typing import Any

import jax
import numpy as np

from jaxnet.check.access.adapters import TORCH, is_dense, is_tensor
from jaxnet.check.access.tensors import ALIGNMENT, reach_of
from jaxnet.core.trees import Tree, is_array, is_inexact


def wave(like: Any) -> Any:
    """Distinct, ordinary values that take few characters to write."""
    return np.cos(np.arange(like.size)).reshape(like.shape).astype(like.dtype)


def source_of(args: tuple[Tree, ...]) -> str:
    """The arguments of a call, in terms of `np`, `jnp`, `jax` and `torch`."""
    tensors, named = [id(a) for a in jax.tree.leaves(args) if is_tensor(a)], set[int]()

    def text(leaf: Any) -> _Text:
        if tensors.count(id(leaf)) < 2:
            return _Text(_source(leaf))
        name, is_new = f"same{tensors.index(id(leaf))}", id(leaf) not in named
        named.add(id(leaf))
        return _Text(f"({name} := {_source(leaf)})" if is_new else name)

    return ", ".join(repr(jax.tree.map(text, arg)) for arg in args)


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _source(leaf: Any) -> str:
    if is_tensor(leaf):
        return _tensor(leaf) if is_dense(leaf) else _sparse(leaf)
    if not is_array(leaf):
        return repr(leaf)
    if jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return f"jax.random.wrap_key_data({_source(jax.random.key_data(leaf))})"
    module = "jnp" if isinstance(leaf, jax.Array) else "np"
    return f"{module}.array({_values(np.asarray(leaf))}, '{leaf.dtype}')"


def _tensor(leaf: Any) -> str:
    options = f"dtype={leaf.dtype}, device='{leaf.device}'"
    if leaf.is_contiguous() and not leaf.storage_offset():
        values = _values(TORCH.to_host(leaf))
        return f"torch.tensor({values}, {options}, requires_grad={leaf.requires_grad})"
    offset = min(leaf.storage_offset(), leaf.storage_offset() % ALIGNMENT or ALIGNMENT)
    whole = leaf.detach().as_strided([offset + reach_of(leaf)], [1], leaf.storage_offset() - offset)
    memory, view = (
        _values(TORCH.to_host(whole)),
        f"as_strided{tuple(leaf.shape), leaf.stride(), offset}",
    )
    return f"torch.tensor({memory}, {options}).{view}.requires_grad_({leaf.requires_grad})"


def _sparse(leaf: Any) -> str:
    from jaxnet.check.pytorch import sparse

    name, keywords = sparse.constructor_of(leaf)
    keywords["values"] = sparse.values_of((leaf.detach(),))[0]
    given = ", ".join(f"{key}={_source(value)}" for key, value in keywords.items())
    return f"torch.{name}({given}).requires_grad_({leaf.requires_grad})"


def _values(array: Any) -> str:
    if array.size > 1 and (array == array.flat[0]).all():
        return f"np.full({array.shape}, {_literal(array.ravel()[0])})"
    if array.size > 1 and is_inexact(array) and np.array_equal(array, wave(array)):
        return f"np.cos(np.arange({array.size})).reshape({array.shape})"
    return _literal(array)


def _literal(array: Any) -> str:
    if array.ndim:
        return f"[{', '.join(map(_literal, array))}]"
    if is_inexact(array) and array.dtype.itemsize < 4:  # these print too few digits of their own
        array = array.astype(np.float32)
    return str(array).replace("inf", "np.inf")
