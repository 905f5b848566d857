"""The layers, one family to a file, each with its forward and backward rule side by side."""

from jaxnet.layers.activations import Gelu, LeakyRelu, Relu, Sigmoid, Softmax, Tanh
from jaxnet.layers.conv import Conv
from jaxnet.layers.dense import Dense, Flatten
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.norm import BatchNorm, LayerNorm
from jaxnet.layers.pooling import MaxPool, MeanPool, PyramidPool
from jaxnet.layers.residual import Residual

__all__ = [
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "Gelu",
    "LayerNorm",
    "LeakyRelu",
    "MaxPool",
    "MeanPool",
    "PyramidPool",
    "Relu",
    "Residual",
    "Sigmoid",
    "Softmax",
    "Tanh",
]
