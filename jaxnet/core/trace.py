"""A network laid open: what each of its layers received and returned."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxnet.core.container import Call, StandIn
from jaxnet.core.frozen import freeze, thaw
from jaxnet.core.layer import (
    Layer,
    LayerError,
    Mode,
    Params,
    join,
    run_backward,
    run_forward,
    snake_name,
    walk,
)
from jaxnet.core.trees import Tree, find


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerTrace:
    """One layer's part in a forward and a backward pass.

    It was called with `params`, `input` and `mode`, and returned `output`. Its backward rule
    turned the gradient `doutput` into `dparams` and `dinput`.
    """

    params: Params
    input: Tree
    mode: Mode
    output: Tree
    doutput: Tree
    dparams: Params
    dinput: Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Visit:
    """A layer's part in a forward pass. In a loop it is a stack of calls, shaped like `loops`."""

    path: str = field(metadata={"static": True})
    params: Params
    input: Tree
    mode: Mode
    output: Tree
    saved: Any
    loops: Any = np.False_

    def call(self, index: tuple[int, ...]) -> "Visit":
        """One call out of the stack."""
        return jax.tree.map(lambda leaf: leaf[index], self) if index else self


def visits(net: Layer, params: Params, x: Tree, mode: Mode) -> dict[str, list[Visit]]:
    """Run `net` forward, and give the visits to each layer by its path.

    They travel in `saved`, which is the one way out of a container's `scan` or `vmap`.
    """
    found: dict[str, list[Visit]] = {path: [] for path in walk(net)}

    def collect(saved: Any) -> None:
        for node in find(saved, Visit, Call):
            if isinstance(node, Visit):
                found[node.path].append(replace(node, saved=None))
            collect(thaw(node.saved))

    collect(run_forward(_watched(net, _Watched), params, x, mode)[1])
    return found


def visited_shapes(net: Layer, params: Params, x: Tree, mode: Mode) -> dict[str, list[Visit]]:
    """`visits` without computing anything: the shapes and dtypes of each visit's first call."""

    def firsts(*args: Any) -> dict[str, list[Visit]]:
        found = visits(net, *args).items()
        return {path: [v.call((0,) * np.ndim(v.loops)) for v in seen] for path, seen in found}

    return jax.eval_shape(firsts, params, x, mode)  # type: ignore[no-any-return]


def learning_obstacle(net: Layer, params: Params, x: Tree, mode: Mode) -> str | None:
    """Which layer cannot learn from a batch shaped like `x`, and why, if there is one."""
    seen = visited_shapes(net, params, x, mode)
    for path, layer in walk(net).items():
        for visit in seen[path]:
            if problem := layer.cannot_learn_from(visit.input):
                return str(LayerError(layer, problem, (path,) if path else ()))
    return None


def trace(
    net: Layer, params: Params, x: Tree, mode: Mode, gradient_at: Callable[[Tree], Tree]
) -> OrderedDict[str, LayerTrace]:
    """Run `net` forward, then backward from `gradient_at(output)`, watching the innermost layers.

    A layer that is called more than once is listed as `name[0]`, `name[1]`…
    """
    log: dict[str, dict[int, LayerTrace]] = defaultdict(dict)
    level = get_opaque_trace_state()

    def tell(path: str, number: Any, step: LayerTrace) -> None:
        if get_opaque_trace_state() == level:  # values cannot leave a container's own `vmap`
            log[path][int(number)] = step

    traced = _watched(net, partial(_Traced, numbers=count(), tell=tell))
    y, saved = run_forward(traced, params, x, mode)
    run_backward(traced, params, x, saved, gradient_at(y))
    steps = OrderedDict()  # JAX sorts a plain dict
    for path, layer in walk(net).items():
        if not any(log[join(path, name)] for name in layer.named_children()):
            for i, number in enumerate(sorted(calls := log[path])):
                steps[(path or snake_name(net)) + f"[{i}]" * (len(calls) > 1)] = calls[number]
    return steps


def _watched(layer: Layer, watcher: Callable[[Layer, str], Layer], path: str = "") -> Layer:
    children = layer.named_children().items()
    inner = {name: _watched(child, watcher, join(path, name)) for name, child in children}
    return watcher(layer.with_children(inner), path)


@dataclass(frozen=True)
class _Watched(StandIn):
    """Saves a `Visit`."""

    path: str

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Visit]:
        y, saved = run_forward(self.plain, params, x, mode)
        return y, Visit(self.path, params, x, mode, y, freeze(saved))

    def backward(self, params: Params, saved: Visit, dy: Tree) -> tuple[Params, Tree]:
        return run_backward(self.plain, params, saved.input, thaw(saved.saved), dy)


@dataclass(frozen=True)
class _Traced(_Watched):
    """Numbers each call, and tells of its backward pass."""

    numbers: Iterator[int]
    tell: Callable[[str, Any, LayerTrace], None]

    def forward(self, params: Params, x: Tree, mode: Mode) -> Any:
        with self._unrolled():
            y, visit = super().forward(params, x, mode)
        return y, (visit, np.int32(next(self.numbers)))

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        visit, number = saved
        with self._unrolled():
            gradients = super().backward(params, visit, dy)
        step = LayerTrace(params, visit.input, visit.mode, visit.output, dy, *gradients)
        self.tell(self.path, number, step)
        return gradients

    @contextmanager
    def _unrolled(self) -> Iterator[None]:
        """Makes a container's loops Python's own, in which the numbers stay known under `jit`."""
        with jax.disable_jit(bool(self.named_children())), jax.ensure_compile_time_eval():
            yield
