"""The one look that every figure and table shares. Importing this module applies it."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from rich import box
from rich.console import Console
from rich.table import Table

FIGURES = Path(__file__).resolve().parent.parent / "docs" / "figures"

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#777777"
COLOURS = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, BLACK)
LINES = ("-", "--", "-.", ":")

WIDTH = 9.0
"""Inches. At this width the text stays readable in a README."""

mpl.use("agg")
mpl.rcParams.update(
    {
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 11,
        "figure.constrained_layout.use": True,
        "figure.figsize": (WIDTH, 3.8),
        "font.size": 10,
        "grid.color": "#EAEAEA",
        "image.cmap": "cividis",
        "legend.fontsize": 9,
        "legend.frameon": False,
        "lines.linewidth": 1.8,
        "lines.markersize": 5,
        "savefig.dpi": 120,
    }
)


def band(axes: Axes, x: np.ndarray, seeds: np.ndarray, label: str, style: str = "-") -> None:
    """Draw the median of the rows of `seeds`, and shade from their least to their greatest."""
    (line,) = axes.plot(x, np.median(seeds, 0), style, label=label)
    axes.fill_between(x, seeds.min(0), seeds.max(0), color=line.get_color(), alpha=0.2, lw=0)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with floats to three digits."""
    made = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*(f"{c:.3g}" if isinstance(c, float | np.floating) else str(c) for c in row))
    Console(markup=False).print(made)


def save(figure: Figure, name: str) -> None:
    """Write `docs/figures/NAME.png` with a palette of 256 colours, which keeps it small."""
    drawn, path = io.BytesIO(), FIGURES / f"{name}.png"
    figure.savefig(drawn, format="png")
    FIGURES.mkdir(parents=True, exist_ok=True)
    picture = Image.open(drawn).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    print(f"Figure: {path}")
