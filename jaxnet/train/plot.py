"""The curves of a history."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxnet.core.validate import printable

WIDE_RANGE = 30
"""Positive values that span more than this factor get a logarithmic axis."""

FEW_EPOCHS = 30
"""Up to this many epochs are marked with dots, without which a single one would not show."""


def plot_curves(columns: Mapping[str, np.ndarray]) -> Any:
    """A figure with a panel for each column, which it shares with its twin from validation."""
    from matplotlib import pyplot, ticker

    names = [name for name in columns if not name.startswith("validation_")]
    figure, panels = pyplot.subplots(
        1, len(names), figsize=(4.5 * len(names), 3.2), layout="constrained", squeeze=False
    )
    for name, panel in zip(names, panels[0], strict=True):
        curves = {"training": name, "validation": f"validation_{name}"}
        values = {label: columns[column] for label, column in curves.items() if column in columns}
        for label, curve in values.items():
            marker = "." if len(curve) <= FEW_EPOCHS else None
            panel.plot(np.arange(1, len(curve) + 1), curve, marker=marker, label=label)
        drawn = np.concatenate(list(values.values()))
        drawn = drawn[np.isfinite(drawn)]
        if drawn.size and 0 < WIDE_RANGE * drawn.min() < drawn.max():
            panel.set_yscale("log")
        panel.set_xlabel("epoch")
        panel.set_ylabel(printable(name), parse_math=False)
        panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        panel.legend(frameon=False)
    return figure
