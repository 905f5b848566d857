"""The kinds of thing that can be trained, told apart."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jaxnet.core.layer import Layer, Params
from jaxnet.objective import Batch, Objective
from jaxnet.train.metrics import Metric, as_metrics
from jaxnet.train.models import Model, Network
from jaxnet.train.outside import Outside, Stateful

AnyObjective: TypeAlias = Objective | Stateful | Callable[[Params, Batch], Any]
"""An `Objective`, a `Stateful`, or any function `(params, batch) -> (loss, grads)`."""


def as_model(objective: AnyObjective, metrics: Mapping[str, Metric] | None = None) -> Model:
    """`objective` as a `Model`. What cannot be one, such as a bare network, is refused."""
    if isinstance(objective, Objective):
        return Network(objective, as_metrics(metrics))
    if isinstance(objective, Layer) or not (callable(objective) or isinstance(objective, Stateful)):
        raise TypeError(
            f"objective is a {type(objective).__name__}, expected Objective(net, loss), a Stateful "
            "or a function (params, batch) -> (loss, grads)"
        )
    return Outside(objective, as_metrics(metrics))
