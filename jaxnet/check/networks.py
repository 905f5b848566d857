"""Checks of layers and objectives: each rule on its own, so that blame falls on one."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, keystr

from jaxnet.check.access.compiled import Subject, settings
from jaxnet.check.access.layout import combine, partition
from jaxnet.check.access.pullbacks import gradients_for
from jaxnet.check.engine import check
from jaxnet.check.reports.report import Report, Row, conclude, excuse, inexact_names
from jaxnet.core.chain import Chain, require_layer
from jaxnet.core.layer import Layer, Mode, Params, is_builtin, run_backward, run_forward, snake_name
from jaxnet.core.loss import Loss
from jaxnet.core.trace import named_layers, trace
from jaxnet.core.trees import Tree, is_inexact, refill
from jaxnet.objective import Batch, Objective, run_loss, run_loss_backward, unpack


def check_layer(
    layer: Layer,
    params: Params,
    x: Tree,
    *,
    mode: Mode | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check the backward rule of a layer, or of each layer in a network at the input it gets.

    Args:
        layer: A layer or a network.
        params: Its parameters.
        x: An input. A few examples are enough.
        mode: By default training mode, with a key and the initial state.
        inexact: Names of layers, or of whole blocks, that differ from the true gradient on
            purpose. They are measured and shown, and do not fail the check.
        seed: The seed of the random cotangents and probes, and of the default mode's key.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    require_layer("layer", layer)
    mode = mode or _training_mode(layer, params, seed)
    excused = _excused(inexact, named_layers(layer))
    rows, _ = _layer_rows(layer, params, x, mode, excused, seed)
    if _has_own_wiring(layer) and _all_sound(rows):
        whole = _check("network", _layer_subject, layer, (params, x), mode, seed)
        rows += _end_to_end([_input_row(row, ()) for row in whole], rows)
    return conclude(rows or [Row("inconclusive", "network", hint=_NOTHING)], raises)


def check_objective(
    objective: Objective,
    params: Params,
    batch: Batch,
    *,
    mode: Mode | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check each layer, the loss and the penalty, and then `objective.grad` end to end.

    The last covers the very code that trains, speed tricks included. It is left out when a part
    has failed, so that blame stays on that part. The keyword arguments are `check_layer`'s.
    """
    __tracebackhide__ = True
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective is a {type(objective).__name__}, expected an Objective; "
            "for a plain function use check_grad or audit"
        )
    net, loss, (x, target) = objective.net, objective.loss, unpack(batch)
    mode = mode or _training_mode(net, params, seed)
    excused = _excused(inexact, [*named_layers(net), snake_name(loss)])
    rows, y = _layer_rows(net, params, x, mode, excused, seed)

    run_loss(loss, y, target)  # outside jit, where a bad target can raise
    for row in _check(snake_name(loss), _loss_subject, loss, y, target, seed, _length(y)):
        row = replace(row, leaf="y" + row.leaf)
        rows.append(excuse(row) if row.rule in excused else row)
    if any(map(is_inexact, jax.tree.leaves(params))):
        if objective.l2:
            rows += _by_path(_check("penalty", _penalty_subject, objective, params, None, seed))
        if _all_sound(rows):
            fixed = (x, target, mode)
            whole = _check(
                "objective", _objective_subject, objective, params, fixed, seed, _length(y)
            )
            rows += _end_to_end(_by_path(whole), rows)
    return conclude(rows, raises)


def _layer_rows(
    net: Layer, params: Params, x: Tree, mode: Mode, excused: set[str], seed: int
) -> tuple[list[Row], Tree]:
    """The rows of every layer that has floats to check, and the network's output."""
    with settings(wide=False):
        seen, y = _compiled(_tracer, net)(params, x, mode)
    rows = []
    for name, layer in named_layers(net).items():
        args = (seen[name].params, seen[name].input)
        if not all(jax.tree.leaves(partition(part)[0]) for part in (args, seen[name].output)):
            continue
        prefix = tuple(map(DictKey, name.split("/"))) if isinstance(net, Chain) else ()
        for row in _check(name, _layer_subject, layer, args, seen[name].mode, seed, _length(x)):
            row = _input_row(row, prefix)
            rows.append(excuse(row) if name in excused else row)
    return rows, y


def _check(
    name: str,
    build: Callable[[Any], Subject],
    thing: Any,
    args: Tree,
    fixed: Tree,
    seed: int,
    batch_size: int | None = None,
) -> list[Row]:
    floats, others = partition(jax.tree.map(jnp.asarray, args))
    fixed = jax.tree.map(jnp.asarray, (others, fixed))
    return check(name, _compiled(build, thing), floats, fixed, seed, batch_size)


def _compiled(build: Callable[[Any], Any], thing: Any) -> Any:
    """`build(thing)`, reused only if it is made of jaxnet's own classes, with the same methods.

    A user's rule may call anything, and a check must not answer for code that has since changed.
    """
    parts = list(_parts(thing))
    if not all(map(is_builtin, parts)):
        return build(thing)
    rules = [getattr(type(part), name, None) for part in parts for name in ("forward", "backward")]
    return _cached(build, thing, tuple(rules))


def _parts(thing: Any) -> Iterator[Any]:
    yield thing
    if isinstance(thing, Objective):
        yield from (*_parts(thing.net), thing.loss)
    elif isinstance(thing, Chain):
        yield from (part for _, child in thing.children for part in _parts(child))


@functools.lru_cache(maxsize=64)
def _cached(build: Callable[[Any], Any], thing: Any, rules: Any) -> Any:
    return build(thing)


def _tracer(net: Layer) -> Callable[..., Any]:
    def run(params: Params, x: Tree, mode: Mode) -> Any:
        return trace(net, params, x, mode, lambda y: y), net(params, x, mode)

    return jax.jit(run)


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

    return Subject(function, pullback)


def _loss_subject(loss: Loss) -> Subject:
    def function(floats: Tree, fixed: Tree) -> Tree:
        return run_loss(loss, combine(floats, fixed[0]), fixed[1])[0]

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        y = combine(floats, fixed[0])
        dy = run_loss_backward(loss, y, run_loss(loss, y, fixed[1])[1], jnp.asarray(cotangents[0]))
        return gradients_for("backward", dy, floats)

    return Subject(function, pullback)


def _penalty_subject(objective: Objective) -> Subject:
    return _scalar_subject(
        lambda params, _: jnp.asarray(objective.penalty(params)),
        lambda params, _: objective.penalty_grad(params),
    )


def _objective_subject(objective: Objective) -> Subject:
    return _scalar_subject(
        lambda params, fixed: objective(params, fixed[:2], fixed[2]),
        lambda params, fixed: objective.grad(params, fixed[:2], fixed[2]),
    )


def _scalar_subject(value: Callable[..., Any], gradient: Callable[..., Tree]) -> Subject:
    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        gradients = gradients_for("grad", gradient(combine(floats, fixed[0]), fixed[1]), floats)
        return [cotangents[0] * g for g in gradients]

    return Subject(lambda floats, fixed: value(combine(floats, fixed[0]), fixed[1]), pullback)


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
    """Rows for the whole network, which is inexact if any part is."""
    return list(map(excuse, whole)) if any(row.verdict == "inexact" for row in parts) else whole


def _all_sound(rows: list[Row]) -> bool:
    return all(row.verdict in ("ok", "inexact") for row in rows)


def _has_own_wiring(layer: Layer) -> bool:
    """Whether some container, such as `Residual`, has a backward rule of its own."""
    return isinstance(layer, Chain) and (
        type(layer) is not Chain or any(_has_own_wiring(child) for _, child in layer.children)
    )


def _excused(inexact: Iterable[str], layers: Iterable[str]) -> set[str]:
    """The layers that `inexact` names, directly or by a block that holds them."""
    families = {
        name: ["/".join(name.split("/")[: i + 1]) for i in range(name.count("/") + 1)]
        for name in layers
    }
    names = inexact_names(inexact, [name for family in families.values() for name in family])
    return {name for name, family in families.items() if names.intersection(family)}


def _training_mode(net: Layer, params: Params, seed: int) -> Mode:
    return Mode(jax.random.key(seed), net.init_state(params), train=True)


def _length(batch: Tree) -> int | None:
    shape = np.shape(jax.tree.leaves(batch)[0])
    return shape[0] if shape else None


_NOTHING = "there is nothing to check: no layer maps floats to floats"
