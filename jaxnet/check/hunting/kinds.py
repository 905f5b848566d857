"""The kinds of thing that can be searched: a function, a bare pair, a layer and an objective."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxnet.check.access.compiled import Task
from jaxnet.check.access.pairs import of_pair
from jaxnet.check.access.pullbacks import of_transform, reverse_mode
from jaxnet.check.access.tensors import is_pytorch
from jaxnet.check.functions import check_rule, check_vjp
from jaxnet.check.hunting.target import Settings, Target
from jaxnet.check.networks import check_layer, check_objective, objective_subject, training_mode
from jaxnet.check.reports.report import Report
from jaxnet.check.signatures import name_of, parameter_names
from jaxnet.core.autodiff import custom_vjp
from jaxnet.core.layer import Layer
from jaxnet.core.trees import Tree, on_device, partition
from jaxnet.objective import Objective

Arguments = tuple[Tree, ...]


def of_function(
    f: Any,
    args: Arguments,
    order: int,
    reference: Any,
    settings: Settings,
    spelled: tuple[str, str] | None = None,
) -> Target:
    """A JAX or PyTorch function. `spelled` is the source text of it and of its reference."""
    name, twin = spelled or (_spelled(f), _spelled(reference, "reference"))
    extras = f", order={order}" * (order != 1) + f", reference={twin}" * bool(reference)

    def mapped(axes: tuple[int | None, ...], args: Arguments) -> Target:
        texts = f"jax.vmap({name}, {axes})", f"jax.vmap({twin}, {axes})"
        over = jax.vmap(f, axes), args, order, reference and jax.vmap(reference, axes)
        return of_function(*over, settings._replace(where=None), texts)

    return Target(
        args,
        parameter_names(f, len(args)),
        lambda args: of_transform(reverse_mode, f, args, order, reference, settings.seed),
        _reporter(partial(check_vjp, f, order=order, reference=reference), settings),
        _call(f"check_vjp({name}, …{extras}", settings),
        settings,
        None if is_pytorch(f, args) else mapped,
    )


def of_bare_pair(
    f: Any, backward: Any, args: Arguments, reference: Any, settings: Settings
) -> Target:
    """A function and its `backward`."""
    extras = f", reference={_spelled(reference, 'reference')}" * bool(reference)
    return Target(
        args,
        parameter_names(f, len(args)),
        lambda args: [of_pair(f, backward, args, reference)],
        _reporter(partial(check_rule, f, backward, reference=reference), settings),
        _call(f"check_rule({_spelled(f)}, {_spelled(backward, 'backward')}, …{extras}", settings),
        settings,
    )


def of_layer(layer: Layer, args: Arguments, settings: Settings) -> Target:
    """A layer in training mode. It is screened as a whole, and its report blames the part."""

    def function(params: Tree, x: Tree) -> Tree:
        return custom_vjp(layer)(params, x, training_mode(layer, params, settings.seed))

    whole = settings._replace(inexact=[])
    target = of_function(function, args, 1, None, whole, ("jn.custom_vjp(layer)", ""))
    report = _reporter(partial(check_layer, layer), settings)
    mapped = None if settings.inexact else target.mapped
    return replace(
        target, report=report, call=_call("check_layer(layer, …", settings), mapped=mapped
    )


def of_objective(objective: Objective, args: Arguments, settings: Settings) -> Target:
    """An objective's gradient for its parameters. The batch varies, but has no gradient."""

    def tasks(args: Arguments) -> list[Task]:
        params, batch = on_device(args)
        floats, others = partition(params)
        mode = training_mode(objective.net, params, settings.seed)
        return [Task(objective_subject(objective), floats, (others, (batch, mode)))]

    report = _reporter(partial(check_objective, objective), settings)
    return Target(
        args,
        ["params", "batch"],
        tasks,
        report,
        _call("check_objective(objective, …", settings),
        settings,
    )


def _reporter(check: Callable[..., Report], settings: Settings) -> Callable[[Arguments], Report]:
    return lambda args: check(*args, raises=False, **_options(settings))


def _call(start: str, settings: Settings) -> str:
    return f"jn.{start}{''.join(f', {k}={v!r}' for k, v in _options(settings).items())})"


def _options(settings: Settings) -> dict[str, Any]:
    """The options of the public check that are not at their defaults."""
    options = {
        "rtol": settings.rtol,
        "inexact": settings.inexact or None,
        "skip": settings.skip or None,
        "seed": settings.seed or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _spelled(f: Any, otherwise: str = "f") -> str:
    name = name_of(f) + ".apply" * isinstance(getattr(f, "__self__", None), type)
    is_named = hasattr(f, "__name__") and name.replace(".", "").isidentifier()
    return name if is_named else otherwise
