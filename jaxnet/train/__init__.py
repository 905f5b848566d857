"""Training: descent, `fit`, L-BFGS and checkpoints. Nothing here knows any particular layer."""

from jaxnet.train.descent import Descent
from jaxnet.train.evaluate import evaluate, predict
from jaxnet.train.fit import fit
from jaxnet.train.minimize import Minimum, cost_function, minimize
from jaxnet.train.objectives import Stateful
from jaxnet.train.run import CheckpointError, DivergenceError, History, Interrupted, Run, SaveError
from jaxnet.train.storage import load, save

__all__ = [
    "CheckpointError",
    "Descent",
    "DivergenceError",
    "History",
    "Interrupted",
    "Minimum",
    "Run",
    "SaveError",
    "Stateful",
    "cost_function",
    "evaluate",
    "fit",
    "load",
    "minimize",
    "predict",
    "save",
]
