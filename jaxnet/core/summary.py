"""A table of a network's layers, for a terminal or a notebook."""

import html
import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax

from jaxnet.core.arrays import as_arrays
from jaxnet.core.autodiff import uses_autodiff
from jaxnet.core.layer import Layer, Mode, Params, require_layer, snake_name, stood_for, walk
from jaxnet.core.trace import visited_shapes
from jaxnet.core.trees import Tree
from jaxnet.core.validate import printable


class SummaryRow(NamedTuple):
    """One layer: its path, class, output shape, and the parameters that no child of it stores."""

    name: str
    kind: str
    shape: Tree
    parameters: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The `rows` of `summary`, and the `total` of their parameters. It prints as a table."""

    rows: tuple[SummaryRow, ...]
    total: int

    def __repr__(self) -> str:
        table = self._cells()
        a, b, c, d = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(f"{n:{a}}  {k:{b}}  {s:{c}}  {p:>{d}}" for n, k, s, p in table)

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str = "td") -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *body = self._cells()
        return f"<table>{line(head, 'th')}{''.join(map(line, body))}</table>"

    def _cells(self) -> list[tuple[str, ...]]:
        body = [(n, kind, str(shape or ""), f"{count:,}") for n, kind, shape, count in self.rows]
        head, foot = ("layer", "kind", "output", "parameters"), ("total", "", "", f"{self.total:,}")
        return [tuple(map(printable, cells)) for cells in (head, *body, foot)]


def summary(net: Layer, x: Tree) -> Summary:
    """Each layer of `net` with its output's shape for the input `x`, and its parameter count.

    Nothing is computed, so `x` may be a `jax.ShapeDtypeStruct`. A tied parameter counts once.
    """
    require_layer("net", net)
    key, x = jax.random.key(0), as_arrays("x", x)
    params = jax.eval_shape(net.init, key, x)
    seen = visited_shapes(net, params, x, Mode(key, jax.eval_shape(net.init_state, params)))
    rows = []
    for path, layer in walk(net).items():
        stored = reduce(lambda tree, name: tree.get(name, {}), path.split("/"), params)
        stored = stored if path else params
        count = _count(stored) - sum(_count(stored.get(name)) for name in layer.named_children())
        if path or count or not layer.named_children():
            shape = jax.tree.map(lambda a: a.shape, seen[path][-1].output) if seen[path] else None
            kind = type(plain := stood_for(layer)).__name__ + " (autodiff)" * uses_autodiff(plain)
            rows.append(SummaryRow(path or snake_name(net), kind, shape, count))
    return Summary(tuple(rows), _count(params))


def _count(params: Params) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
