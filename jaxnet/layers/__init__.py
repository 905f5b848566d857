"""The layers, one family to a file, each with its forward and backward rule side by side."""

from jaxnet.layers.activations import Relu, Sigmoid, Softmax, Tanh
from jaxnet.layers.dense import Dense, Flatten

__all__ = ["Dense", "Flatten", "Relu", "Sigmoid", "Softmax", "Tanh"]
