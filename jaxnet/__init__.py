"""Neural networks with hand-written gradients, and a checker for any gradient in JAX."""

from jaxnet.autodiff import custom_vjp
from jaxnet.core import Layer, LayerError, Mode
from jaxnet.initializers import symmetric_uniform
from jaxnet.layers import *  # noqa: F403
from jaxnet.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    Loss,
    MeanSquaredError,
    SigmoidCrossEntropy,
    SoftmaxCrossEntropy,
)
from jaxnet.network import Chain, chain
from jaxnet.objective import Objective
from jaxnet.trace import LayerTrace
from jaxnet.train import *  # noqa: F403
