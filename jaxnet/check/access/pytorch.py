"""PyTorch code as functions of NumPy arrays. It runs only if the user has imported torch."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.check.access.compiled import Function, Pullback, Subject
from jaxnet.core.trees import Tree, combine, is_array, is_inexact, partition


def is_tensor(leaf: object) -> bool:
    """Whether `leaf` is a PyTorch tensor."""
    return "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)


def has_tensors(tree: Tree) -> bool:
    """Whether any leaf is one."""
    return any(map(is_tensor, jax.tree.leaves(tree)))


def float_part(tree: Tree) -> Tree:
    """The tree with only its float tensors and arrays."""
    return partition(
        _plain(tree), lambda leaf: _is_float(leaf) if is_tensor(leaf) else is_inexact(leaf)
    )[0]


def to_arrays(tree: Tree) -> Tree:
    """The tree with each float tensor as an array of the same dtype."""

    def array(tensor: Any) -> Any:
        if tensor.is_complex() and tensor.element_size() < 8:
            raise TypeError(f"a tensor has dtype {tensor.dtype}, expected one that NumPy can hold")
        tensor = tensor.detach().to_dense()
        if _is_half(tensor.dtype):
            return tensor.float().numpy(force=True).astype(jnp.dtype(str(tensor.dtype)[6:]))
        return tensor.numpy(force=True).copy()

    return jax.tree.map(lambda leaf: array(leaf) if _is_float(leaf) else leaf, _plain(tree))


def to_tensors(arrays: Tree, like: Tree) -> Tree:
    """The inverse, for a tree shaped like `like`."""
    return jax.tree.map(
        lambda a, b: to_tensor(a, b) if _is_float(b) and is_array(a) else a, arrays, like
    )


def to_tensor(array: Any, like: Any) -> Any:
    """A tensor on the device of `like`, and with its strides if the shapes are the same."""
    torch, array = sys.modules["torch"], np.asarray(array)
    dtype = getattr(torch, array.dtype.name)
    values = torch.from_numpy(np.array(array, np.float32 if _is_half(dtype) else None))
    if like.layout != torch.strided:
        raise TypeError(f"a tensor has the layout {like.layout}, expected a dense one")
    if array.shape != tuple(like.shape):
        return values.to(like.device, dtype)
    return torch.empty_like(like, dtype=dtype).copy_(values)


class Autograd:
    """What `torch.autograd` does for the tensors among `args` that require a gradient.

    Attributes:
        floats: Those tensors, as arrays.
        fixed: The other float tensors, which are widened with them.
    """

    def __init__(self, args: tuple[Tree, ...]) -> None:
        tensors, self._others = partition(args, _is_float)
        self._like = partition(tensors, lambda tensor: tensor.requires_grad)
        self.floats, self.fixed = to_arrays(self._like)

    def subject(self, f: Callable[..., Tree], reference: Callable[..., Tree] | None) -> Subject:
        """`f` and its backward pass, for the outputs that require a gradient."""
        return Subject(
            self._function(f),
            self._pullback(f),
            reference and self._function(reference),
            reference_pullback=reference and self._pullback(reference),
            handovers={
                "as a view that is not contiguous": self._pullback(f, view=_strided),
                "to a second branch too, so that it must not be changed": self._pullback(f, uses=2),
            },
        )

    def _function(self, f: Callable[..., Tree]) -> Function:
        return lambda floats, fixed: to_arrays(self._run(f, floats, fixed)[1])

    def _pullback(
        self, f: Callable[..., Tree], view: Any = lambda dy: dy, uses: int = 1
    ) -> Pullback:
        """PyTorch's complex gradients are the conjugates of JAX's."""

        def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
            weights: list[Any] = []
            for _ in range(uses):
                inputs, outputs = map(jax.tree.leaves, self._run(f, floats, fixed))
                weights = weights or [
                    view(to_tensor(dy.conj(), y).to(y.dtype))
                    for dy, y in zip(cotangents, outputs, strict=True)
                ]
                gradients = _gradients(outputs, inputs, weights)
            return [dx.conj() for dx in to_arrays(gradients)]

        return pullback

    def _run(self, f: Callable[..., Tree], floats: Tree, fixed: Tree) -> tuple[Tree, Tree]:
        torch = sys.modules["torch"]
        inputs, constants = to_tensors((floats, fixed), self._like)
        pairs = zip(jax.tree.leaves(inputs), jax.tree.leaves(self._like[0]), strict=True)
        if isinstance(f, torch.nn.Module):
            f = _with_own_weights(
                f, [new.real.dtype for new, old in pairs if new.dtype != old.dtype]
            )
        with torch.enable_grad():
            # A function may change its arguments in place, which a leaf of the graph forbids.
            copies = jax.tree.map(lambda tensor: tensor.requires_grad_().clone(), inputs)
            outputs = _plain(f(*combine(combine(copies, constants), self._others)))
            outputs = partition(outputs, lambda y: is_tensor(y) and y.requires_grad)[0]
            return inputs, jax.tree.map(lambda y: y.to_dense(), outputs)


def _with_own_weights(module: Any, widened: list[Any]) -> Callable[..., Tree]:
    """A module on copies of its weights and statistics, as wide as its input has been made."""
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    copies = {
        name: tensor.detach().to(
            widened[0] if widened and tensor.is_floating_point() else tensor.dtype, copy=True
        )
        for name, tensor in state.items()
    }
    return lambda *args: sys.modules["torch"].func.functional_call(module, copies, args)


def _strided(tensor: Any) -> Any:
    """The same numbers with the axes stored in reverse order, and with gaps between them."""
    reverse = list(range(tensor.ndim))[::-1]
    spaced = tensor.new_zeros(*tensor.shape[::-1], 2)[..., 0].permute(reverse)
    return spaced.copy_(tensor)


def gradient_of(f: Callable[..., Tree], weight: Callable[[int, Any], Any]) -> Callable[..., Tree]:
    """The gradient of `f` for cotangents `weight(i, shape)`, as a function to differentiate."""

    def gradient(*args: Tree) -> Tree:
        def live(tree: Tree) -> list[Any]:
            return [
                leaf for leaf in jax.tree.leaves(tree) if is_tensor(leaf) and leaf.requires_grad
            ]

        inputs, outputs = live(args), live(_plain(f(*args)))
        weights = [y.new_tensor(weight(i, tuple(y.shape))) for i, y in enumerate(outputs)]
        gradients = _gradients(outputs, inputs, weights, create_graph=True)
        # A gradient that was computed outside the graph claims to have no slope.
        return [
            dx if dx.requires_grad else dx + 0 * x for dx, x in zip(gradients, inputs, strict=True)
        ]

    return gradient


def _gradients(outputs: list[Any], inputs: list[Any], weights: list[Any], **options: bool) -> Any:
    grad = sys.modules["torch"].autograd.grad
    return list(grad(outputs, inputs, weights, materialize_grads=True, **options))


def _is_half(dtype: Any) -> bool:
    """Whether it must pass through float32, since PyTorch cannot hand bfloat16 to NumPy."""
    return bool(dtype.is_floating_point and dtype.itemsize < 4)


def _is_float(leaf: Any) -> bool:
    return is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex())


def _plain(tree: Tree) -> Tree:
    """PyTorch returns several values in tuples of its own, which JAX does not look into."""
    return jax.tree.map(lambda leaf: tuple(leaf) if isinstance(leaf, tuple) else leaf, tree)
