"""Checks of layers and objectives: each rule on its own, so that blame falls on one."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, keystr

from jaxnet.check.access.compiled import Subject, settings
from jaxnet.check.access.pullbacks import of_gradient
from jaxnet.check.attempts import public
from jaxnet.check.engine import check
from jaxnet.check.programs.running import jitted
from jaxnet.check.reports.report import Report, conclude
from jaxnet.check.reports.row import Row, as_inexact, inexact_names
from jaxnet.check.signatures import source_of
from jaxnet.check.uses.table import skip_uses
from jaxnet.check.verdicts.table import severity
from jaxnet.core.arrays import as_arrays
from jaxnet.core.autodiff import uses_autodiff
from jaxnet.core.chain import Chain
from jaxnet.core.layer import (
    Layer,
    Mode,
    Params,
    join,
    require_layer,
    run_backward,
    run_forward,
    snake_name,
    stood_for,
    walk,
)
from jaxnet.core.loss import Loss, run_loss, run_loss_backward
from jaxnet.core.mixed import Mixed
from jaxnet.core.trace import Visit, visits
from jaxnet.core.trees import Tree, combine, gradients_for, is_inexact, on_device, partition, refill
from jaxnet.core.validate import require_rows
from jaxnet.core.weights import as_rows
from jaxnet.objective import Batch, Objective, unpack

SAMPLED_CALLS = 3
"""A layer in a loop is checked at its first, middle and last call. The check of the container
around it covers the others, and only if that is not ok are they checked one by one."""


@public
def check_layer(
    layer: Layer,
    params: Params,
    x: Tree,
    *,
    mode: Mode | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check the backward rule of a layer, or of each layer in a network at the input it gets.

    A container is checked too, unless a layer inside it has failed.

    Args:
        layer: A layer or a network.
        params: Its parameters.
        x: An input. A few examples are enough.
        mode: By default training mode, with a key and the initial state.
        rtol: The error to accept, as a share of each leaf's gradient, such as a solver's tolerance.
        inexact: Names of layers, or of whole blocks, that differ from the true gradient on
            purpose. They are measured and shown, and do not fail the check.
        skip: Uses to leave out, as for `check_vjp`. A layer is pure, so all its uses are alike.
        seed: The seed of the random cotangents and probes, and of the default mode's key.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    require_layer("layer", layer)
    skip_uses(skip)
    mode = mode or training_mode(layer, params, seed)
    judge = functools.partial(_check, seed=seed, rtol=rtol)
    rows, _ = _layer_rows(
        layer, params, as_arrays("x", x), mode, _inexact_rules(inexact, layer), judge
    )
    return conclude(rows or [Row("inconclusive", "network", hint=_NOTHING)], raises)


@public
def check_objective(
    objective: Objective,
    params: Params,
    batch: Batch,
    *,
    mode: Mode | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check each layer, the loss and the penalty, and then `objective.grad` end to end.

    The last covers the shortcuts that a step takes on a batch of this size. It is left out when a
    part has failed, so that blame stays on that part. The keyword arguments are `check_layer`'s.
    """
    __tracebackhide__ = True
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective is a {type(objective).__name__}, expected an Objective; "
            "for a plain function use check_grad or audit"
        )
    skip_uses(skip)
    net, loss, (x, target, weights) = objective.net, objective.loss, unpack(batch)
    batch = (x, target) if weights is None else (x, target, weights)
    mode = mode or training_mode(net, params, seed)
    on_purpose = _inexact_rules(inexact, net, snake_name(loss))
    judge = functools.partial(_check, seed=seed, rtol=rtol)
    rows, y = _layer_rows(net, params, x, mode, on_purpose, judge)

    require_rows(x, y)
    if weights is not None:
        y, target, _ = as_rows(y, target, weights)
    loss.check_target(y, target)
    if not np.isfinite(_run(lambda *args: run_loss(loss, *args)[0], y, target)).all():
        run_loss(loss, y, target)  # outside jit, where a bad output can raise
    for row in judge(snake_name(loss), _loss_subject(loss), y, target, _length(y)):
        row = replace(row, leaf="y" + row.leaf)
        rows.append(as_inexact(row) if row.rule in on_purpose else row)
    if any(map(is_inexact, jax.tree.leaves(params))):
        if objective.l2:
            subject = _penalty_subject(objective)
            rows += _by_path(judge("penalty", subject, params, ()))
        if _all_sound(rows):
            subject = objective_subject(objective)
            whole = judge("objective", subject, params, (batch, mode), _length(x))
            rows += _end_to_end(_by_path(whole), rows)
    return conclude(rows, raises)


def _layer_rows(
    net: Layer, params: Params, x: Tree, mode: Mode, on_purpose: set[str], judge: Callable[..., Any]
) -> tuple[list[Row], Tree]:
    """The rows of every layer that has floats to check, and the network's output."""
    with settings(wide=False):
        seen = _run(functools.partial(visits, net), params, x, mode)
    return _Inspection(seen, on_purpose, judge, _length(x)).rows("", net), seen[""][0].output


@dataclass(frozen=True)
class _Inspection:
    """The checks of a network's layers, each at the arguments that it was `seen` to get."""

    seen: dict[str, list[Visit]]
    on_purpose: set[str]
    judge: Callable[..., list[Row]]
    batch_size: int | None

    def rows(self, path: str, layer: Layer, every_call: bool = False) -> list[Row]:
        """The children's rows and, if they pass, the layer's own."""

        def of_children(every_call: bool) -> list[Row]:
            children = layer.named_children().items()
            return [r for n, child in children for r in self.rows(join(path, n), child, every_call)]

        inner = of_children(every_call)
        if type(stood_for(layer)) is Chain or not _all_sound(inner):  # a plain chain adds no rule
            return inner
        own = _end_to_end(self._own_rows(path, layer, every_call), inner)
        skipped = any(len(self._calls(part)) > SAMPLED_CALLS for part in walk(layer, path))
        if skipped and not every_call and any(row.verdict != "ok" for row in own):
            inner = of_children(every_call=True)
        return inner + own if _all_sound(inner) else inner

    def _own_rows(self, path: str, layer: Layer, every_call: bool) -> list[Row]:
        """For each leaf, its worst row among the layer's calls."""
        name, calls = _name(path, layer), self._calls(path)
        subject = _layer_subject(stood_for(layer))
        if not every_call and len(calls) > SAMPLED_CALLS:
            calls = [calls[i] for i in np.linspace(0, len(calls) - 1, SAMPLED_CALLS, dtype=int)]
        worst: dict[str, Row] = {}
        for visit, index in calls:
            call = visit.call(index)
            given, plain = (call.params, call.input, call.mode), layer
            while isinstance(plain, Mixed):  # its casts would hide the rule's own precision
                given, plain = plain.plain_call(*given), plain.plain
            args, mode = given[:2], given[2]
            if all(jax.tree.leaves(partition(part)[0]) for part in (args, call.output)):
                for row in self.judge(name, subject, args, mode, self.batch_size):
                    row = _input_row(row, self._prefix(path))
                    worst[row.leaf] = max(
                        row, worst.get(row.leaf, row), key=lambda r: severity(r.verdict)
                    )
        rows = [as_inexact(row) if name in self.on_purpose else row for row in worst.values()]
        note = _BY_AUTODIFF if uses_autodiff(stood_for(layer)) else ""
        return [replace(row, hint=row.hint or note) for row in rows]

    def _prefix(self, path: str) -> tuple[DictKey, ...]:
        """The keys to a layer's parameters. A container may store a child's as its own."""
        params = self.seen[""][0].params
        keys: list[DictKey] = []
        for name in path.split("/"):
            if isinstance(params, Mapping) and name in params:
                params, keys = params[name], [*keys, DictKey(name)]
        return tuple(keys)

    def _calls(self, path: str) -> list[tuple[Visit, tuple[int, ...]]]:
        return [(v, index) for v in self.seen[path] for index in np.ndindex(np.shape(v.loops))]


def _check(
    name: str,
    subject: Subject,
    args: Tree,
    fixed: Tree,
    batch_size: int | None = None,
    *,
    seed: int,
    rtol: float | None,
) -> list[Row]:
    floats, others = partition(on_device(args))
    fixed = on_device((others, fixed))
    return check(name, subject, floats, fixed, seed, batch_size, rtol=rtol)


def _run(function: Callable[..., Tree], *args: Tree) -> Tree:
    return jitted(function, *args)[0](*args)


def _layer_subject(layer: Layer) -> Subject:
    def function(floats: Tree, fixed: Tree) -> Tree:
        params, x = combine(floats, fixed[0])
        return layer(params, x, fixed[1])

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        params, x = combine(floats, fixed[0])
        y, saved = run_forward(layer, params, x, fixed[1])
        outputs, others = partition(y)
        dy = refill(outputs, map(jnp.asarray, cotangents))
        dy = combine(dy, jax.tree.map(lambda a: jnp.zeros(a.shape), others))
        return gradients_for("backward", run_backward(layer, params, x, saved, dy), floats)

    return Subject(function, pullback, source=source_of(layer.backward))


def _loss_subject(loss: Loss) -> Subject:
    def function(floats: Tree, fixed: Tree) -> Tree:
        return run_loss(loss, combine(floats, fixed[0]), fixed[1])[0]

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        y = combine(floats, fixed[0])
        dy = run_loss_backward(loss, y, run_loss(loss, y, fixed[1])[1], jnp.asarray(cotangents[0]))
        return gradients_for("backward", dy, floats)

    return Subject(function, pullback, source=source_of(loss.backward))


def _penalty_subject(objective: Objective) -> Subject:
    return _of_method(lambda params: jnp.asarray(objective.penalty(params)), objective.penalty_grad)


def objective_subject(objective: Objective) -> Subject:
    """J and its gradient, with `fixed` the other parameters and then `(batch, mode)`."""
    return _of_method(objective, objective.grad)


def _of_method(value: Callable[..., Any], gradient: Callable[..., Tree]) -> Subject:
    def at(f: Callable[..., Any], floats: Tree, fixed: Tree) -> Any:
        return f(combine(floats, fixed[0]), *fixed[1])

    return of_gradient(
        functools.partial(at, value),
        lambda floats, fixed: gradients_for("grad", at(gradient, floats, fixed), floats),
    )


def _input_row(row: Row, prefix: tuple[Any, ...]) -> Row:
    """A row about `(params, x)`, with its path made relative to the user's parameters."""
    if not row.path:
        return row
    if row.path[0].idx == 1:
        return replace(row, path=row.path[1:], leaf="x" + keystr(row.path[1:]))
    return replace(_by_path([replace(row, path=row.path[1:])])[0], path=prefix + row.path[1:])


def _by_path(rows: list[Row]) -> list[Row]:
    return [replace(row, leaf=keystr(row.path, simple=True, separator="/")) for row in rows]


def _end_to_end(whole: list[Row], parts: list[Row]) -> list[Row]:
    """Rows for a whole, which is inexact if any of its parts is."""
    return list(map(as_inexact, whole)) if any(row.verdict == "inexact" for row in parts) else whole


def _all_sound(rows: list[Row]) -> bool:
    return not any(row.fails for row in rows)


def _name(path: str, layer: Layer) -> str:
    return path or ("network" if layer.named_children() else snake_name(layer))


def _inexact_rules(inexact: Iterable[str], net: Layer, *others: str) -> set[str]:
    """The rules that `inexact` names, directly or by a block that holds them."""
    known = [*(_name(path, layer) for path, layer in walk(net).items()), *others]
    blocks = tuple(f"{name}/" for name in inexact_names(inexact, known))
    return {name for name in known if f"{name}/".startswith(blocks)}


def training_mode(net: Layer, params: Params, seed: int) -> Mode:
    """The mode in which a check runs by default."""
    return Mode(jax.random.key(seed), net.init_state(params), train=True)


def _length(batch: Tree) -> int | None:
    shape = np.shape(jax.tree.leaves(batch)[0])
    return shape[0] if shape else None


_BY_AUTODIFF = "its backward rule is autodiff, so no hand rule was checked"
_NOTHING = "there is nothing to check: no layer maps floats to floats"
