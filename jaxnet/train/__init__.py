"""Training: descent, `fit` and evaluation. Nothing here knows any particular layer."""

from jaxnet.train.descent import Descent
from jaxnet.train.evaluate import evaluate, predict
from jaxnet.train.fit import fit
from jaxnet.train.objectives import Stateful
from jaxnet.train.run import DivergenceError, History, Run

__all__ = [
    "Descent",
    "DivergenceError",
    "History",
    "Run",
    "Stateful",
    "evaluate",
    "fit",
    "predict",
]
