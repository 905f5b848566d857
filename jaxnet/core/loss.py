"""What a loss is."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from jax import Array

from jaxnet.core.trees import Tree
from jaxnet.core.validate import Description


@dataclass(frozen=True)
class Loss(metaclass=Description):
    """A frozen description of a per-example loss and its backward rule."""

    takes_logits: ClassVar[bool] = False
    """Whether the loss applies a softmax or a sigmoid itself."""

    @abstractmethod
    def forward(self, y: Tree, target: Tree) -> tuple[Array, Any]:
        """One loss per example, and whatever `backward` needs."""

    @abstractmethod
    def backward(self, saved: Any, dlosses: Array) -> Tree:
        """The gradient for `y`, given one for each example's loss."""

    def check_target(self, y: Tree, target: Tree) -> None:
        """Raise a `ValueError` if `target` does not suit an output of the shape of `y`."""
