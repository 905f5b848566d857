"""Each checker as a function `(f, args) -> verdict`, at its default settings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.test_util import check_grads

import jaxnet as jn
from experiments.checkers.rules import opaque

Checker = Callable[[Any, tuple[Any, ...]], str]


def by_jaxnet(f: Any, args: tuple[Any, ...]) -> str:
    return jn.check_vjp(f, *args, raises=False).verdict


def by_jaxnet_opaque(f: Any, args: tuple[Any, ...]) -> str:
    """With finite differences alone, in one dtype, as the other checkers have to work."""
    return by_jaxnet(opaque(f, args), args)


def by_jax(f: Any, args: tuple[Any, ...]) -> str:
    try:
        check_grads(jax.jit(f), args, order=1, modes=["rev"])
    except AssertionError:
        return "wrong"
    return "ok"


def by_torch(f: Any, args: tuple[Any, ...]) -> str:
    """`gradcheck` on the very same function and rule, wrapped as an `autograd.Function`."""
    if sum(arg.size for arg in args) > 5_000:  # it builds whole Jacobians, on failing in any mode
        return "too large"
    value, pull = jax.jit(f), jax.jit(lambda g, *args: jax.vjp(f, *args)[1](g))

    def forward(context: Any, *tensors: Any) -> Any:
        context.args = [_array(tensor) for tensor in tensors]
        return _tensor(value(*context.args))

    def backward(context: Any, g: Any) -> Any:
        return tuple(map(_tensor, pull(_array(g), *context.args)))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    wrapped: Any = type("Rule", (torch.autograd.Function,), methods)
    tensors = [_tensor(arg).requires_grad_() for arg in args]
    passed = torch.autograd.gradcheck(wrapped.apply, tensors, raise_exception=False)
    return "ok" if passed else "wrong"


CHECKERS: dict[str, Checker] = {
    "jaxnet": by_jaxnet,
    "jaxnet, behind a callback": by_jaxnet_opaque,
    "jax.test_util.check_grads": by_jax,
    "torch.autograd.gradcheck": by_torch,
}


def _tensor(array: Any) -> Any:
    return torch.from_numpy(np.array(array, float)).to(getattr(torch, array.dtype.name))


def _array(tensor: Any) -> Any:
    return jnp.asarray(tensor.detach().double().numpy(), str(tensor.dtype).removeprefix("torch."))
