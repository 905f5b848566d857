"""The kinds of thing that can be searched: a function, a bare pair, a layer and an objective."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxnet.check.access.adapters import is_dense, is_tensor
from jaxnet.check.access.compiled import Subject, Task
from jaxnet.check.access.pairs import of_pair
from jaxnet.check.access.pullbacks import forward_mode, of_transform, reverse_mode
from jaxnet.check.access.tensors import is_pytorch
from jaxnet.check.functions import check_jvp, check_rule, check_vjp
from jaxnet.check.hunting.target import Settings, Target, varies
from jaxnet.check.networks import check_layer, check_objective, objective_subject, training_mode
from jaxnet.check.reports.report import Report
from jaxnet.check.signatures import closed_over, is_module, name_of, parameter_names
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

    is_torch = is_pytorch(f, args)
    vmap, module = (sys.modules["torch"].vmap, "torch") if is_torch else (jax.vmap, "jax")

    def mapped(axes: tuple[int | None, ...], args: Arguments) -> Target:
        texts = f"{module}.vmap({name}, {axes})", f"{module}.vmap({twin}, {axes})"
        over = vmap(f, axes), args, order, reference and vmap(reference, axes)
        return of_function(*over, settings._replace(where=None), texts)

    def in_mode(mode: Callable[..., Subject], check: Callable[..., Report]) -> Target:
        return Target(
            args,
            parameter_names(f, len(args)),
            lambda args: of_transform(mode, f, args, order, reference, settings.seed),
            _reporter(partial(check, f, order=order, reference=reference), settings),
            _call(f"{check.__name__}({name}, …{extras}", settings),
            settings,
            varies=_varying_tensors(f) if is_torch else varies,
        )

    target = in_mode(reverse_mode, check_vjp)
    return replace(target, mapped=mapped, forward=in_mode(forward_mode, check_jvp))


def _varying_tensors(f: Any) -> Callable[[Any], bool]:
    """A Python number is an option. A module's weight stays, since it knows that very tensor.

    So does a sparse or a jagged tensor, which has no other values of the same kind to draw.
    """
    modules = filter(is_module, [f, *closed_over(f).values()])
    weights = {id(weight) for module in modules for weight in module.parameters()}
    return lambda leaf: is_tensor(leaf) and is_dense(leaf) and id(leaf) not in weights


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
        target,
        report=report,
        call=_call("check_layer(layer, …", settings),
        mapped=mapped,
        forward=None,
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
