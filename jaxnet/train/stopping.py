"""Early stopping."""

import math
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from jaxnet.core.validate import require_count, require_number


@dataclass(frozen=True)
class EarlyStopping:
    """Has `fit` stop once it no longer improves, and return the best epoch's run.

    Attributes:
        patience: How many epochs in a row may pass without a better value.
        monitor: The column of the history to watch, such as `"validation_accuracy"`.
        mode: Whether `"min"` or `"max"` is best. It may be left out for a name that ends in
            `loss`, `error` or `accuracy`.
        min_delta: By how much a value must beat the best so far to count as better.
    """

    patience: int
    monitor: str = "validation_loss"
    _: KW_ONLY
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require_count("patience", self.patience)
        require_number("min_delta", self.min_delta, least=0)
        if not isinstance(self.monitor, str):
            raise TypeError(f"monitor is {self.monitor!r}, expected a name from the history")
        if self.mode is None and self.monitor.endswith(("loss", "error", "accuracy")):
            object.__setattr__(self, "mode", "max" if self.monitor.endswith("accuracy") else "min")
        if self.mode not in ("min", "max"):
            raise ValueError(
                f"mode is {self.mode!r}, expected 'min' or 'max' to say which {self.monitor!r} "
                "is best"
            )

    def require_column(self, columns: Collection[str]) -> None:
        """Refuse a history that will not have the value to watch."""
        if self.monitor not in columns:
            lacking = self.monitor.startswith("validation_") and "validation_loss" not in columns
            raise ValueError(
                f"stop watches {self.monitor!r}, expected one of {list(columns)}"
                + ("; pass validation data" if lacking else "")
            )


class Watch:
    """Follows the values that `rule` watches, starting with those of earlier epochs."""

    def __init__(self, rule: EarlyStopping, earlier: Iterable[float]) -> None:
        self.rule, self._lowest, self._waited = rule, math.inf, 0
        for value in earlier:
            self.improves(value)

    def improves(self, value: float) -> bool:
        """Note an epoch's value, and tell whether it is the best so far.

        NaN never is, and the patience starts only once there is a best value to go back to.
        """
        value = value if self.rule.mode == "min" else -value
        if better := bool(value < self._lowest - self.rule.min_delta):
            self._lowest = value
        self._waited = 0 if better or self._lowest == math.inf else self._waited + 1
        return better

    @property
    def is_over(self) -> bool:
        """Whether the patience has run out."""
        return self._waited >= self.rule.patience
