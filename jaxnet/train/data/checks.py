"""What data must be like, checked before compiled code would turn a mistake into NaN."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.batches import count_rows
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import Jitted, specs
from jaxnet.core.trees import Tree, all_finite, is_inexact, is_traced, widen
from jaxnet.core.validate import count_examples, require_finite
from jaxnet.objective import Batch
from jaxnet.train.devices.mesh import gathered
from jaxnet.train.metrics import Tally
from jaxnet.train.models import Model

EXPLAINED_TOGETHER = 256
"""So many examples are run outside compiled code, to hear why their result is not finite."""


class DataCheck:
    """Refuses data of a form that a model cannot take, and targets that its loss cannot.

    The inputs are not searched for NaN here. Compiled code screens them on the device.
    """

    def __init__(self, model: Model) -> None:
        self.model, self._output = model, Jitted(_output, model)
        self._latest: dict[bool, Any] = {}  # asking `_output` again would slow a small step by half

    def __call__(
        self, name: str, params: Params, data: Batch, mode: Mode, like: Batch = None
    ) -> None:
        """Check the whole of the data, or else a part that is used in batches `like` this one."""
        self.model.inputs(name, data)
        count = count_examples(name, data)
        form = _form((params, data, like))
        before, y = self._latest.get(mode.train, (None, None))
        if form != before:
            batch = data if like is None else like
            mode = mode.for_rows(slice(count_rows(batch)))
            y = specs(self._output.shapes(params, batch, mode), count)
            self._latest[mode.train] = form, y
        if y is not None and not is_traced(data[1:]):
            try:
                self.model.check_targets(y, (None, *gathered(data[1:])), like is None)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


def require_mask_for(mode: Mode, count: int) -> None:
    """Refuse a mask that is not for `count` examples, since a slice of it would be clamped."""
    if mode.mask is not None and np.shape(mode.mask)[:1] != (count,):
        raise ValueError(
            f"mode.mask has shape {np.shape(mode.mask)}, expected one row for each of {count}"
        )


def screen(tree: Tree) -> jax.Array:
    """A number that is finite only if all of `tree` is, since a sum keeps any NaN or infinity."""
    sums = (abs(widen(a).sum()) for a in filter(is_inexact, jax.tree.leaves(tree)))
    return sum(sums, jnp.float32(0))


def may_be_non_finite(tree: Tree) -> bool:
    """A quick look at a tree on the device. Traced values pass it."""
    return fails(Jitted(screen)(tree))


def fails(screened: jax.Array) -> bool:
    """Whether the result of `screen` is known not to be finite."""
    return not isinstance(screened, jax.core.Tracer) and not math.isfinite(jax.device_get(screened))


def require_finite_inputs(name: str, inputs: Tree, allow_nan: bool, first: int = 0) -> None:
    """Refuse what a layer could hide from the result, as `Tanh` does an infinity.

    `inputs` is on the device, and starts at the example `first`.
    """
    if may_be_non_finite(inputs):
        inputs = jax.tree.map(np.asarray, gathered(inputs))
        if allow_nan:
            inputs = jax.tree.map(lambda a: np.where(a != a, np.zeros_like(a), a), inputs)
        require_finite(f"from row {first} on, {name}" if first else name, inputs)


def explain_non_finite(name: str, model: Model, params: Params, data: Batch, mode: Mode) -> None:
    """Raise a `ValueError` if the arguments are to blame for a result that is not finite."""
    data = gathered(data)
    require_finite(name, model.inputs(name, data))
    require_finite("params", params)
    if not model.by_hand:  # an outside model has nothing more to say
        return
    tally = Jitted(_tally, model)
    for first in range(0, count_examples(name, data), EXPLAINED_TOGETHER):
        rows = slice(first, first + EXPLAINED_TOGETHER)
        some, own = jax.tree.map(operator.itemgetter(rows), data), mode.for_rows(rows)
        if not all_finite(tally(params, some, own).sums["loss"]):
            if not model.is_weightless(some):
                model.tally(params, some, own)  # outside `jit`, a layer or a loss can raise
            return


def _form(tree: Tree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [getattr(a, "aval", None) or (np.shape(a), np.result_type(a)) for a in leaves]


def _tally(model: Model, params: Params, batch: Batch, mode: Mode) -> Tally:
    return model.tally(params, batch, mode)


def _output(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    return model.output(params, batch, mode)
