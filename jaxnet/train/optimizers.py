"""What optax's optimisers ask of a training loop, beyond a gradient.

An optimiser is known by the states inside its own, so that it is found in a chain or a wrapper.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import chex  # type: ignore[import-untyped, unused-ignore]
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from optax import contrib

from jaxnet.core.autodiff import value_function
from jaxnet.core.layer import Params
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import Tree, cast_like, find, is_traced

STEADY_STEPS = 1000
"""The mean loss of so many steps has little noise, however long an epoch is."""


class Lookahead(NamedTuple):
    """The state of `optax.lookahead` with its slow parameters. The run has the fast ones."""

    slow: Params
    inner: Tree


def init_state(optimizer: Any, params: Params) -> Tree:
    """The optimiser's state before any update."""
    if getattr(optimizer.init, "__module__", None) == optax.lookahead.__module__:
        return Lookahead(params, optimizer.init(optax.LookaheadParams.init_synced(params)))
    return optimizer.init(params)


def update(
    optimizer: Any,
    state: Tree,
    params: Params,
    loss: Array,
    grads: Params,
    value_and_grad: Callable[[Params], tuple[Array, Params]],
) -> tuple[Params, Tree]:
    """The next parameters and state. `value_and_grad` is for those that look at other points."""
    grads = jax.tree.map(jnp.conj, grads)  # JAX's complex gradient is the conjugate of uphill
    if isinstance(state, Lookahead):
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = optimizer.update(grads, state.inner, both)
        both = optax.apply_updates(both, updates)
        return both.fast, cast_like(Lookahead(both.slow, inner), state)

    # Both SAM and the line searches refuse the arguments that they do not use.
    extras = {"value": loss, "grad": grads, "value_fn": value_function(value_and_grad)}
    if find(state, contrib.SAMState):
        extras = {"grad_fn": lambda params, _: jax.tree.map(jnp.conj, value_and_grad(params)[1])}
    elif find(state, contrib.SophiaState | contrib.HutchinsonState):
        extras["obj_fn"] = extras["value_fn"]
    if not isinstance(optimizer, optax.MultiSteps):  # it hands them on, without saying so
        optimizer = optax.with_extra_args_support(optimizer)
    updates, next_state = optimizer.update(grads, state, params, **extras)
    chex.assert_trees_all_equal_sizes(updates, params, exception_type=ValueError)
    return optax.apply_updates(params, updates), cast_like(next_state, state)


def evaluation_params(state: Tree, params: Params) -> Params:
    """The parameters that the optimiser means to be used, where it trains at others."""
    if not _trains_elsewhere(jax.tree.structure(state)):
        return params
    if isinstance(state, Lookahead):
        return state.slow
    for sam in find(state, contrib.SAMState):
        if sam.cache is not None:  # between two real steps, the parameters are an adversary's
            params = _merged(partial(jnp.where, sam.steps_since_sync > 0), sam.cache, params)
    for free in find(state, contrib.ScheduleFreeState):
        params = _merged(partial(_average, free), free.z, params)
    return params


def states_by_name(stored: dict[str, Any], params: dict[str, Any]) -> Tree:
    """The states that `evaluation_params` reads, from a state's leaves by their stored names.

    The parameters go by what follows "params" in theirs.
    """

    def held(prefix: str) -> dict[str, Any]:
        return {name: stored.get(prefix + name, optax.MaskedNode()) for name in params}

    if "opt_state/inner/steps_since_sync" in stored:
        return Lookahead(held("opt_state/slow"), None)
    states: list[Any] = []
    for place, _, field in (name.rpartition("/") for name in stored):
        if field == "weight_sum" and (b1 := stored.get(f"{place}/b1")) is not None:
            states.append(contrib.ScheduleFreeState(b1, None, None, None, None, held(f"{place}/z")))
        elif field == "steps_since_sync":
            states.append(
                contrib.SAMState(stored[f"{place}/{field}"], None, None, held(f"{place}/cache"))
            )
    return states


def skips_non_finite(state: Tree) -> bool:
    """Whether the optimiser deals with a gradient that is not finite, so that training goes on."""
    skipping = any(jax.tree.leaves(s.skip_state) for s in find(state, optax.MultiStepsState))
    return skipping or bool(find(state, optax.ApplyIfFiniteState | optax.ZeroNansState))


def has_settable_rates(state: Tree) -> bool:
    """Whether it is made by `inject_hyperparams`, so that a program may set its rates by hand."""
    return bool(find(state, optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState))


def map_hyperparams(f: Callable[..., Array], state: Tree, *others: Tree) -> Tree:
    """The state with `f` of each setting that `inject_hyperparams` holds, and of the others'."""

    def mapped(path: tuple[Any, ...], leaf: Array, *rest: Array) -> Array:
        return f(leaf, *rest) if jax.tree_util.GetAttrKey("hyperparams") in path else leaf

    return jax.tree.map_with_path(mapped, state, *others)


def wants_each_example(state: Tree) -> bool:
    """Whether the optimiser takes a gradient for each example, as DP-SGD does."""
    return bool(find(state, contrib.DifferentiallyPrivateAggregateState))


def wants_only_a_gradient(state: Tree) -> bool:
    """Whether `optimizer.update` may be called in the usual way."""
    special = Lookahead | contrib.SAMState | contrib.SophiaState | contrib.HutchinsonState
    return not (find(state, special) or wants_each_example(state))


def require_usable(optimizer: Any, state: Tree, params: Params, model_state: Tree) -> None:
    """Refuse an optimiser that cannot make an update from what training gives it."""
    if wants_each_example(state) and jax.tree.leaves(model_state):
        raise ValueError(
            "a private optimiser needs each example's own gradient, but this model has state, "
            "which mixes the examples and is not private; use layers without, such as LayerNorm"
        )
    if find(state, optax.LookaheadState) and not isinstance(state, Lookahead):
        raise ValueError(
            "optimizer has optax.lookahead inside it, expected it outermost: its updates must "
            "not be changed, so chain the rest into its fast_optimizer"
        )
    try:
        Jitted(_trial, optimizer).shapes(params)
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(
            f"optimizer cannot update these parameters: {error}. Training gives it the gradient, "
            "the parameters and, if it asks, value, grad, value_fn, grad_fn or obj_fn."
        ) from error


def require_patient_plateau(optimizer: Any, state: Tree, params: Params, steps: int) -> None:
    """Refuse a `reduce_on_plateau` that would take the noise between batches for a plateau.

    It must not judge the loss before it has seen an epoch of `steps`, or else very many.
    """
    steps = min(steps, STEADY_STEPS)
    if steps < 2 or not find(state, contrib.ReduceLROnPlateauState):
        return
    best = Jitted(_best_values, optimizer, steps - 1)(params)
    if not is_traced(best) and np.isfinite(np.array(best, float)).any():
        raise ValueError(
            "reduce_on_plateau would judge the loss of a few mini-batches, take its noise for a "
            "plateau and bring the rate to 0. Give it accumulation_size=the number of steps in an "
            "epoch, so that its patience counts epochs, or train with batch_size=None."
        )


@lru_cache(maxsize=64)  # searching the state takes as long as a small prediction
def _trains_elsewhere(structure: Any) -> bool:
    state = structure.unflatten([0] * structure.num_leaves)
    return bool(find(state, Lookahead, contrib.SAMState, contrib.ScheduleFreeState))


def _trial(optimizer: Any, params: Params, state: Tree = None) -> tuple[Params, Tree]:
    """One update, on a loss of 1 whose gradient is the parameters themselves."""
    state = init_state(optimizer, params) if state is None else state
    grads = (
        jax.tree.map(lambda a: jnp.stack([a, a]), params) if wants_each_example(state) else params
    )
    state, loss = cast_like(state, state), jnp.ones((), jnp.float32)
    params, state = update(optimizer, state, params, loss, grads, lambda params: (loss, params))
    return evaluation_params(state, params), state


def _best_values(optimizer: Any, steps: int, params: Params) -> list[Array]:
    """What each `reduce_on_plateau` has noted after so many steps. `jit` drops all the rest."""
    start = init_state(optimizer, params)
    state, _ = jax.lax.scan(
        lambda state, _: (_trial(optimizer, params, state)[1], None),
        cast_like(start, start),
        length=steps,
    )
    return [plateau.best_value for plateau in find(state, contrib.ReduceLROnPlateauState)]


def _average(state: Any, z: Array, y: Array) -> Any:
    return contrib.schedule_free_eval_params(state._replace(z=z), y)


def _merged(f: Callable[..., Any], held: Params, params: Params) -> Params:
    """`f` of each pair of leaves. An optimiser under a mask holds only some of them."""

    def merge(kept: Any, now: Any) -> Any:
        return now if isinstance(kept, optax.MaskedNode) else f(kept, now).astype(now.dtype)

    return jax.tree.map(merge, held, params, is_leaf=lambda a: isinstance(a, optax.MaskedNode))
