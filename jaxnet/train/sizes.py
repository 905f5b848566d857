"""How many examples are evaluated at a time."""

from typing import NamedTuple

import jax

from jaxnet.core.frozen import freeze, thaw
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import Jitted, specs
from jaxnet.core.programs.walk import equations
from jaxnet.core.trees import Tree, float_info, is_inexact
from jaxnet.objective import Batch
from jaxnet.train.models import Model
from jaxnet.train.run import Run

EVALUATED_TOGETHER = 256
"""How many examples `evaluate` and `predict` take at a time by default, and validation at most."""

ROOMY_BYTES = 2**24
"""Validation takes more examples than a training batch only while no array grows beyond this."""


def validation_size(model: Model, run: Run, held: Batch, trained: int) -> int:
    """How many examples like `held` surely fit in memory, given that `trained` do in training."""
    if trained >= EVALUATED_TOGETHER:
        return EVALUATED_TOGETHER
    largest = footprint(model, run.params, specs(held, trained), run.mode()).largest
    return int(min(trained * max(ROOMY_BYTES // largest, 1), EVALUATED_TOGETHER))


class Footprint(NamedTuple):
    """The bytes of the largest array that evaluation makes or takes, and its coarsest precision."""

    largest: int
    eps: float


def footprint(model: Model, params: Params, batch: Batch, mode: Mode) -> Footprint:
    """The footprint of one batch, from its shapes alone."""
    return Footprint(*thaw(Jitted(_footprint, model).shapes(params, batch, mode)))


def _footprint(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    jaxpr = jax.make_jaxpr(lambda *arguments: model.tally(*arguments))(params, batch, mode)
    arrays = [*jax.tree.leaves(batch), *(v.aval for e in equations(jaxpr) for v in e.outvars)]
    arrays = [array for array in arrays if hasattr(array, "shape")]
    eps = max(float(float_info(dtype).eps) for dtype in {a.dtype for a in arrays if is_inexact(a)})
    return freeze((max(a.size * a.dtype.itemsize for a in arrays) or 1, eps))
