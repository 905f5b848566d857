"""Training as it was when an earlier version of a file was written, to recognise that run."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Layer, Mode, Params, snake_name
from jaxnet.core.trees import Tree
from jaxnet.objective import Objective
from jaxnet.train.data.source import Source
from jaxnet.train.sizes import EVALUATED_TOGETHER
from jaxnet.train.steps import Plan


def as_in_version(version: int, plan: Plan, data: Source) -> tuple[Plan, Source]:
    """The plan and the data with which that version trained. `Plan.version` has the rest."""
    if version == 1:  # it loaded mapped arrays whole
        data = copy.copy(data)
        data.fits = True
    if version < 3:
        objective = copy.copy(plan.model.objective)
        if isinstance(objective, Objective):
            vars(objective)["net"] = _counting_padding(objective.net)
        model = replace(plan.model, objective=objective, reads_weights=False)
        plan = replace(plan, model=model, validation_size=EVALUATED_TOGETHER)
    return replace(plan, version=version), data


def _counting_padding(layer: Layer, is_padded: bool = False) -> Layer:
    if is_padded and snake_name(layer) == "batch_norm":
        return _WithoutMask(layer)
    is_padded |= snake_name(layer) == "padded"
    children = layer.named_children().items()
    return layer.with_children({n: _counting_padding(child, is_padded) for n, child in children})


@dataclass(frozen=True)
class _WithoutMask(StandIn):
    def forward(self, params: Params, x: Tree, mode: Mode) -> Any:
        return self.plain.forward(params, x, replace(mode, mask=None))

    def backward(self, params: Params, saved: Any, dy: Tree) -> Any:
        return self.plain.backward(params, saved, dy)

    def next_state(self, state: Tree, saved: Any) -> Tree:
        return self.plain.next_state(state, saved)
