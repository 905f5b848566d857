"""Keeping a bare pair of PyTorch functions from the tensors and modules that it closes over."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from jaxnet.check.attempts import undoing
from jaxnet.check.pytorch.graphs import tensors_in
from jaxnet.check.pytorch.loans import Loan
from jaxnet.check.pytorch.processes import refuse_collectives, refuse_distributed
from jaxnet.check.pytorch.reach import Reach
from jaxnet.check.pytorch.substitution import Substitution
from jaxnet.core.trees import Tree


def guard_for(functions: list[Any], args: Tree) -> Callable[[], AbstractContextManager[None]]:
    """Makes blocks in which these functions get stand-ins for whatever else they read."""
    for tensor in tensors_in(args):
        refuse_distributed(tensor)
    reach = Reach(functions, args)

    @contextmanager
    def guard() -> Iterator[None]:
        with undoing() as undo:
            loan = Loan(undo, reach)
            refuse_collectives(undo)
            if reach.tensors:
                Substitution(loan).start(undo)
            yield

    return guard
