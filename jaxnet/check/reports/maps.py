"""A picture of the error in each wrong leaf, whatever its size and rank."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxnet.check.access.layout import Vector, largest_finite
from jaxnet.check.reports.row import Row
from jaxnet.core.validate import printable

CELLS = 96
"""A map has at most so many cells to a side. Each shows the worst of its entries."""

COLUMNS = 2
"""How many maps stand side by side."""

TICKS = 16
"""Up to so many blocks along a side are numbered and set apart."""

RIGHT, UNMEASURED, NOT_FINITE = "#f0f0f0", "#a9c4d9", "black"


class Side(NamedTuple):
    """The axes that run down a map, or across it: some make blocks, and one runs inside each."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]


def draw(rows: Sequence[Row], figure: Any) -> Any:
    """The figure, with a map for each of the rows that is wrong and has gradients."""
    rows = [row for row in rows if row.verdict == "wrong" and row.errors]
    columns = min(len(rows), COLUMNS) or 1
    lines = math.ceil(len(rows) / columns)
    figure.set_layout_engine("constrained")
    figure.set_size_inches(5.2 * columns, 3.2 * lines or 0.6)
    if not rows:
        figure.text(0.5, 0.5, "There is no wrong gradient to draw.", ha="center", va="center")
    for number, row in enumerate(rows, 1):
        _draw_one(row, figure.add_subplot(lines, columns, number))
    return figure


def _draw_one(row: Row, panel: Any) -> None:
    from matplotlib import colormaps, colors

    shape = (errors := _errors(row)).shape
    down, across = _sides(shape)
    order = [axis for side in (down, across) for axis in (*side.outer, *side.inner)]
    height, width = (math.prod(shape[i] for i in (*a.outer, *a.inner)) for a in (down, across))
    cells = _pooled(errors.transpose(order).reshape(height, width))
    reds = colors.ListedColormap(colormaps["Reds"](np.linspace(0.25, 0.9, 256)))
    peak = largest_finite(cells) or 1.0
    image = panel.imshow(
        np.minimum(cells, 2 * peak),
        cmap=reds.with_extremes(under=RIGHT, bad=UNMEASURED, over=NOT_FINITE),
        norm=colors.Normalize(peak * 1e-12, peak),
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
        interpolation_stage="rgba",
    )
    bar = panel.figure.colorbar(image, cax=panel.inset_axes((1.03, 0, 0.03, 1)), label="error")
    bar.outline.set_visible(False)
    if row.index is not None:
        place = np.ravel_multi_index([row.index[i] for i in order], [shape[i] for i in order] or [])
        y, x = divmod(int(place), width)
        panel.plot(x, y, "o", ms=11, mfc="none", mec="black", clip_on=False)
    _label(panel.yaxis, panel.axhline, down, shape, "row")
    _label(panel.xaxis, panel.axvline, across, shape, "column")
    panel.spines[:].set_visible(False)
    key = ["grey: right", "ring: the quoted entry"]
    key += ["blue: not measured"] * bool(np.isnan(cells).any())
    key += ["black: not finite"] * bool(np.isinf(cells).any())
    title = textwrap.shorten(printable(f"{row.rule}: {row.leaf}".removeprefix("<lambda>: ")), 200)
    title = textwrap.fill(f"{title}, shape {shape}", 50)
    panel.set_title(title, loc="left", fontsize=11, parse_math=False, pad=16)
    panel.text(0, 1.02, ", ".join(key), transform=panel.transAxes, fontsize=8, color="dimgrey")


def _errors(row: Row) -> Vector:
    """How far each entry is off: 0 if it is right, NaN if that is unknown, or else infinitely."""
    assert row.errors
    gaps, wrong = row.errors.gaps, row.errors.wrong
    return gaps if wrong is None else np.where(wrong | np.isnan(gaps), gaps, 0)


def _sides(shape: tuple[int, ...]) -> tuple[Side, Side]:
    """The two neighbouring axes that are most like an image make the blocks."""
    long = [i for i, n in enumerate(shape) if n > 1]
    if len(shape) <= 2 or len(long) < 2:
        inner = tuple(range(len(shape)))[-2:] if len(shape) <= 2 else tuple(long)
    else:
        inner = max(
            zip(long[-2::-1], long[::-1], strict=False), key=lambda a: min(shape[i] for i in a)
        )
    rest = tuple(i for i in range(len(shape)) if i not in inner)
    last = tuple(i for i in rest if shape[i] > 1)[-1:]
    return Side(tuple(i for i in rest if i not in last), inner[:-1]), Side(last, inner[-1:])


def _pooled(errors: Vector) -> Vector:
    for axis, length in enumerate(errors.shape):
        count = min(length, CELLS)
        errors = np.fmax.reduceat(errors, np.arange(count) * length // count, axis)
    return errors


def _label(ruler: Any, line: Any, side: Side, shape: tuple[int, ...], name: str) -> None:
    from matplotlib import ticker

    outer = [i for i in side.outer if shape[i] > 1]
    blocks, block = (math.prod(shape[i] for i in axes) for axes in (outer, side.inner))
    inner = "".join(f"axis {i}" for i in side.inner)
    if not outer:
        ruler.set_major_locator(
            ticker.MaxNLocator(6, integer=True) if inner else ticker.NullLocator()
        )
        ruler.set_label_text(name if len(shape) == 2 else inner)
        return
    shown = np.arange(0, blocks, math.ceil(blocks / TICKS))
    indices = np.transpose(np.unravel_index(shown, [shape[i] for i in outer]))
    ruler.set_ticks((shown + 0.5) * block - 0.5, [",".join(map(str, a)) for a in indices])
    ruler.set_label_text(f"axis {','.join(map(str, outer))}" + f" ({inner} in each)" * bool(inner))
    for start in range(1, blocks) if blocks <= TICKS else ():
        line(start * block - 0.5, color="white", linewidth=1.5)
