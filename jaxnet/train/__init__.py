"""Training: descent, `fit`, L-BFGS and checkpoints. Nothing here knows any particular layer."""

from jaxnet.train.checkpoints.storage import load, save
from jaxnet.train.descent import Descent
from jaxnet.train.errors import CheckpointError, DivergenceError, Interrupted, SaveError
from jaxnet.train.evaluate import evaluate, predict
from jaxnet.train.fit import fit
from jaxnet.train.lbfgs.minimize import Minimum, cost_function, minimize
from jaxnet.train.metrics import accuracy
from jaxnet.train.models import Stateful
from jaxnet.train.run import History, Run
from jaxnet.train.stopping import EarlyStopping

__all__ = [
    "CheckpointError",
    "Descent",
    "DivergenceError",
    "EarlyStopping",
    "History",
    "Interrupted",
    "Minimum",
    "Run",
    "SaveError",
    "Stateful",
    "accuracy",
    "cost_function",
    "evaluate",
    "fit",
    "load",
    "minimize",
    "predict",
    "save",
]
