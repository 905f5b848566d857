"""Calling PyTorch code and pulling back through it. It runs only if the user has imported torch."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.access.compiled import Function, Pullback, Subject
from jaxnet.core.trees import Tree, combine, partition


def has_tensors(tree: Tree) -> bool:
    """Whether any leaf is a tensor."""
    return any(map(is_tensor, jax.tree.leaves(tree)))


def copied(tree: Tree, like: Tree = None) -> Tree:
    """The tree with a copy of each float tensor, outside any graph, that nobody else will change.

    A copy has the strides of its twin in `like`, if that is given.
    """

    def copy(leaf: Any, twin: Any) -> Any:
        if not (is_tensor(leaf) and is_float(leaf)):
            return leaf
        leaf = leaf.detach().to_dense()
        return leaf.clone() if like is None else _copy_like(leaf, twin)

    tree = _plain(tree)
    return jax.tree.map(copy, tree, tree if like is None else like)


class Autograd:
    """What `torch.autograd` does for the tensors among `args` that require a gradient.

    Attributes:
        floats: Those tensors, outside the graph.
        fixed: The other float tensors, which are widened with them.
    """

    def __init__(self, args: tuple[Tree, ...]) -> None:
        tensors, self._others = partition(args, lambda leaf: is_tensor(leaf) and is_float(leaf))
        self.floats, self.fixed = detached(partition(tensors, lambda a: a.requires_grad))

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
            declared_eps=partial(self._graph_eps, f),
        )

    def _graph_eps(self, f: Callable[..., Tree], floats: Tree, fixed: Tree) -> float:
        """The precision of the coarsest value in the graph that is saved, as under `autocast`.

        What a rule makes for its own use is outside the graph, and so sets no tolerance.
        """
        torch, found = sys.modules["torch"], [0.0]

        def note(saved: Any) -> Any:
            if saved.grad_fn is not None and is_float(saved):
                found.append(torch.finfo(saved.dtype).eps)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            self._run(f, floats, fixed)
        return max(found)

    def _function(self, f: Callable[..., Tree]) -> Function:
        return lambda floats, fixed: copied(self._run(f, floats, fixed)[1])

    def _pullback(
        self, f: Callable[..., Tree], view: Any = lambda dy: dy, uses: int = 1
    ) -> Pullback:
        """PyTorch's complex gradients are the conjugates of JAX's."""

        def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
            weights: list[Any] = []
            for _ in range(uses):
                inputs, outputs = map(jax.tree.leaves, self._run(f, floats, fixed))
                weights = weights or [
                    view(sys.modules["torch"].empty_like(y).copy_(dy.conj()))
                    for dy, y in zip(cotangents, outputs, strict=True)
                ]
                gradients = _gradients(outputs, inputs, weights)
            return list(copied([dx.conj() for dx in gradients]))

        return pullback

    def _run(self, f: Callable[..., Tree], floats: Tree, fixed: Tree) -> tuple[Tree, Tree]:
        torch = sys.modules["torch"]
        pairs = zip(jax.tree.leaves(floats), jax.tree.leaves(self.floats), strict=True)
        if isinstance(f, torch.nn.Module):
            f = _with_own_weights(
                f, [new.real.dtype for new, old in pairs if new.dtype != old.dtype]
            )
        with torch.enable_grad():
            inputs = jax.tree.map(lambda tensor: tensor.detach().requires_grad_(), floats)
            # A function may change its arguments in place, which a leaf of the graph forbids.
            copies = jax.tree.map(_copy_like, (inputs, fixed), (self.floats, self.fixed))
            others = jax.tree.map(lambda a: a.clone() if is_tensor(a) else a, self._others)
            outputs = _plain(f(*combine(combine(*copies), others)))
            outputs = partition(outputs, lambda y: is_tensor(y) and y.requires_grad)[0]
            return inputs, jax.tree.map(lambda y: y.to_dense(), outputs)


def detached(tree: Tree) -> Tree:
    """The tree with its tensors outside the graph. They share their memory with the user's."""

    def detach(tensor: Any) -> Any:
        if tensor.layout != sys.modules["torch"].strided:
            raise TypeError(f"a tensor has the layout {tensor.layout}, expected a dense one")
        return tensor.detach()

    return jax.tree.map(lambda leaf: detach(leaf) if is_tensor(leaf) else leaf, tree)


def _copy_like(tensor: Any, like: Any) -> Any:
    """A copy with the strides of `like`, gaps included, unless its entries share memory."""
    reach = 1
    for stride, length in sorted(zip(like.stride(), like.shape, strict=True)):
        if length > 1 and stride < reach:
            return sys.modules["torch"].empty_like(like, dtype=tensor.dtype).copy_(tensor)
        reach += stride * max(length - 1, 0)
    if reach <= like.numel():
        return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)
    return tensor.new_zeros(reach).as_strided(like.shape, like.stride()).copy_(tensor)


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


def _plain(tree: Tree) -> Tree:
    """PyTorch returns several values in tuples of its own, which JAX does not look into."""
    return jax.tree.map(lambda leaf: tuple(leaf) if isinstance(leaf, tuple) else leaf, tree)
