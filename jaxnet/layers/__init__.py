"""The layers, one family to a file, each with its forward and backward rule side by side."""

from jaxnet.layers.attention import Attention
from jaxnet.layers.branches import Concatenate, Residual, Sum
from jaxnet.layers.norm import RmsNorm
from jaxnet.layers.recurrent import Gru, Lstm, Recurrent
from jaxnet.layers.sequences import Embedding, LastPosition, Padded, Positions
from jaxnet.layers.tied import Tied, tie

__all__ = [
    "Attention",
    "Concatenate",
    "Embedding",
    "Gru",
    "LastPosition",
    "Lstm",
    "Padded",
    "Positions",
    "Recurrent",
    "Residual",
    "RmsNorm",
    "Sum",
    "Tied",
    "tie",
]
