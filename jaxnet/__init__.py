"""Neural networks with hand-written gradients, and a checker for any gradient in JAX."""
# ruff: noqa: F405

from jaxnet import octave
from jaxnet.check.audit import audit
from jaxnet.check.finite import check_finite
from jaxnet.check.functions import check_grad, check_jvp, check_rule, check_vjp
from jaxnet.check.networks import check_layer, check_objective
from jaxnet.check.numerical import NumericalEstimate, numerical_estimate, numerical_grad
from jaxnet.check.reports.report import GradientError, Report, Row
from jaxnet.check.search import search
from jaxnet.core import *  # noqa: F403
from jaxnet.core.autodiff import custom_vjp
from jaxnet.core.chain import Chain, chain
from jaxnet.core.layer import Layer, LayerError, Mode
from jaxnet.core.loss import Loss
from jaxnet.core.trace import LayerTrace
from jaxnet.layers import *  # noqa: F403
from jaxnet.layers.activations import Gelu, LeakyRelu, Relu, Sigmoid, Softmax, Tanh
from jaxnet.layers.branches import Residual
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
from jaxnet.layers.norm import BatchNorm, LayerNorm
from jaxnet.layers.pooling import MaxPool, MeanPool, PyramidPool
from jaxnet.objective import Objective
from jaxnet.train import *  # noqa: F403

__all__ = [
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
    "Flatten",
    "Gelu",
    "GradientError",
    "History",
    "Interrupted",
    "Layer",
    "LayerError",
    "LayerNorm",
    "LayerTrace",
    "LeakyRelu",
    "Loss",
    "MaxPool",
    "MeanPool",
    "MeanSquaredError",
    "Minimum",
    "Mode",
    "NumericalEstimate",
    "Objective",
    "PyramidPool",
    "Relu",
    "Report",
    "Residual",
    "Row",
    "Run",
    "SaveError",
    "Sigmoid",
    "SigmoidCrossEntropy",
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
