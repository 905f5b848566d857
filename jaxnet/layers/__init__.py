"""The layers, one family to a file, each with its forward and backward rule side by side."""

from jaxnet.layers.branches import Concatenate, Residual, Sum
from jaxnet.layers.tied import Tied, tie

__all__ = ["Concatenate", "Residual", "Sum", "Tied", "tie"]
