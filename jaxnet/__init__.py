"""Neural networks with hand-written gradients, and a checker for any gradient in JAX."""

from jaxnet import octave
from jaxnet.autodiff import custom_vjp
from jaxnet.check.audit import audit
from jaxnet.check.functions import check_grad, check_jvp, check_vjp
from jaxnet.check.networks import check_layer, check_objective
from jaxnet.check.numerical import NumericalEstimate, numerical_estimate, numerical_grad
from jaxnet.check.report import GradientError, Report, Row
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
