"""Neural networks with hand-written gradients, and a checker for any gradient in JAX."""

from jaxnet import octave
from jaxnet.check.audit import audit
from jaxnet.check.finite import check_finite
from jaxnet.check.functions import check_grad, check_jvp, check_rule, check_vjp
from jaxnet.check.networks import check_layer, check_objective
from jaxnet.check.numerical import NumericalEstimate, numerical_estimate, numerical_grad
from jaxnet.check.reports.report import GradientError, Report
from jaxnet.check.reports.row import Row
from jaxnet.check.search import search
from jaxnet.core.autodiff import AutodiffLayer, custom_vjp
from jaxnet.core.chain import Chain, chain
from jaxnet.core.container import Container
from jaxnet.core.layer import Layer, LayerError, Mode
from jaxnet.core.loss import Loss
from jaxnet.core.mixed import mixed
from jaxnet.core.summary import Summary, summary
from jaxnet.core.trace import LayerTrace
from jaxnet.layers.activations import Gelu, LeakyRelu, Relu, Sigmoid, Silu, Softmax, Tanh
from jaxnet.layers.attention import Attention
from jaxnet.layers.branches import Concatenate, Product, Residual, Sum
from jaxnet.layers.conv import Conv
from jaxnet.layers.dense import Dense, Flatten
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.initializers import symmetric_uniform
from jaxnet.layers.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    MeanSquaredError,
    SigmoidCrossEntropy,
    SoftmaxCrossEntropy,
)
from jaxnet.layers.norm import BatchNorm, LayerNorm, RmsNorm
from jaxnet.layers.pooling import MaxPool, MeanPool, PyramidPool
from jaxnet.layers.recurrent import Gru, Lstm, Recurrent
from jaxnet.layers.sequences import Embedding, LastPosition, Padded, Positions
from jaxnet.layers.tied import Tied, tie
from jaxnet.objective import Objective
from jaxnet.train.checkpoints.storage import load, save
from jaxnet.train.descent import Descent
from jaxnet.train.errors import CheckpointError, DivergenceError, Interrupted, SaveError
from jaxnet.train.evaluate import evaluate
from jaxnet.train.fit import fit
from jaxnet.train.lbfgs.minimize import Minimum, cost_function, minimize
from jaxnet.train.metrics import accuracy
from jaxnet.train.outside import Stateful
from jaxnet.train.predict import predict
from jaxnet.train.run import History, Run
from jaxnet.train.stopping import EarlyStopping

__all__ = [
    "Attention",
    "AutodiffLayer",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Chain",
    "CheckpointError",
    "Concatenate",
    "Container",
    "Conv",
    "CrossEntropy",
    "Dense",
    "Descent",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flatten",
    "Gelu",
    "GradientError",
    "Gru",
    "History",
    "Interrupted",
    "LastPosition",
    "Layer",
    "LayerError",
    "LayerNorm",
    "LayerTrace",
    "LeakyRelu",
    "Loss",
    "Lstm",
    "MaxPool",
    "MeanPool",
    "MeanSquaredError",
    "Minimum",
    "Mode",
    "NumericalEstimate",
    "Objective",
    "Padded",
    "Positions",
    "Product",
    "PyramidPool",
    "Recurrent",
    "Relu",
    "Report",
    "Residual",
    "RmsNorm",
    "Row",
    "Run",
    "SaveError",
    "Sigmoid",
    "SigmoidCrossEntropy",
    "Silu",
    "Softmax",
    "SoftmaxCrossEntropy",
    "Stateful",
    "Sum",
    "Summary",
    "Tanh",
    "Tied",
    "accuracy",
    "audit",
    "chain",
    "check_finite",
    "check_grad",
    "check_jvp",
    "check_layer",
    "check_objective",
    "check_rule",
    "check_vjp",
    "cost_function",
    "custom_vjp",
    "evaluate",
    "fit",
    "load",
    "minimize",
    "mixed",
    "numerical_estimate",
    "numerical_grad",
    "octave",
    "predict",
    "save",
    "search",
    "summary",
    "symmetric_uniform",
    "tie",
]
