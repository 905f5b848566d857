"""Gradient descent as pure functions for the compiler: one step, and many."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxnet.core.batches import count_rows, scan_batches, slice_rows
from jaxnet.core.frozen import freeze, thaw
from jaxnet.core.layer import Mode, Params, child_key
from jaxnet.core.programs.jitted import Jitted, specs
from jaxnet.core.trees import Tree, all_finite, cast_like, is_inexact, mismatch, widen, widen_floats
from jaxnet.core.validate import count_examples
from jaxnet.fast.loops import scan_for_steps
from jaxnet.objective import Batch
from jaxnet.train import optimizers
from jaxnet.train.data.shuffle import epoch_order
from jaxnet.train.devices.mesh import split_rows
from jaxnet.train.metrics import Tally
from jaxnet.train.models import Model, Outcome
from jaxnet.train.rounding import has_half, rounded_like, unrounded
from jaxnet.train.run import Run
from jaxnet.train.sizes import EVALUATED_TOGETHER


@dataclass(frozen=True)
class Plan:
    """A `Descent` and its metrics, as training uses them.

    Attributes:
        validation_size: How many examples validation takes at a time.
        version: That of the stored run to reproduce. Before 4, an outside model was always
            validated in batches, and injected hyperparameters were rounded like the parameters.
            Before 3, each step divided by its own Σw and rounded to the nearest float. Version 1
            also joined no last batch to the one before, and validated at the training parameters.
    """

    model: Model
    optimizer: Any
    batch_size: int | None
    validation_size: int = EVALUATED_TOGETHER
    version: int = 4

    def batch_sizes(self, run: Run, data: Batch) -> tuple[int, int]:
        """The examples in each whole batch of an epoch, and in a last one that differs, or 0.

        A remainder that is too short for the model to learn from joins the batch before it.
        """
        count = count_rows(data)
        size = min(self.batch_size or count, count)
        self.require_learning(run, specs(data, size))
        if (last := count % size) and self.version > 1 and self.obstacle(run, specs(data, last)):
            last += size
        return size, last

    def require_learning(self, run: Run, batch: Batch) -> None:
        """Refuse a usual batch of a shape from which the model cannot learn."""
        if obstacle := self.obstacle(run, batch):
            raise ValueError(obstacle)

    def obstacle(self, run: Run, batch: Batch) -> str | None:
        """Why the model cannot learn from a batch of this shape, if it cannot."""
        return thaw(self._obstacle.shapes(run.params, batch, run.mode(train=True)))  # type: ignore[no-any-return]

    def is_weighted(self, run: Run, batch: Batch) -> bool:
        """Whether steps on batches of this shape need to know the data's mean weight."""
        return self.version > 2 and self._weigh.shapes(run, batch, freeze(None)) is not None

    def weight(self, run: Run, data: Batch, size: int | None = None) -> float:
        """Σw over a batch that `is_weighted`, or over `data` in batches of `size`."""
        return float(self._weigh(run, data, freeze(size)) or 0)

    @cached_property
    def _weigh(self) -> Jitted:
        return Jitted(
            lambda model, run, data, size: _total_weight(model, thaw(size), run, data), self.model
        )

    @cached_property
    def _obstacle(self) -> Jitted:
        return Jitted(_obstacle, self.model)


def step_mode(run: Run) -> Mode:
    """The mode of the run's next step."""
    return Mode(jax.random.fold_in(child_key(run.key, "step"), run.step), run.state, train=True)


def update(plan: Plan, run: Run, batch: Batch, mean_weight: Any = None) -> tuple[Run, Array, Tally]:
    """θ ← θ + the optimiser's update for ∂J/∂θ. The loss and the tally are from before it.

    Given the `mean_weight` of an example in all the data, the step divides its Σw·loss by what a
    batch of this size weighs on average. By its own Σw, a small batch would cancel its weights.
    """
    fresh_state = partial(optimizers.init_state, plan.optimizer)
    if problem := mismatch("opt_state", run.opt_state, jax.eval_shape(fresh_state, run.params)):
        raise ValueError(
            f"the run was made for another optimiser or other parameters: {problem}; "
            "start one with descent.init(run.params, key, run.state)"
        )
    batch, mode = split_rows(batch), step_mode(run)
    model, is_half = plan.model, plan.version > 2 and has_half(run.params)
    widest = widen_floats if is_half else lambda tree: tree

    def counted(params: Params, outcome: Outcome, grads: Params) -> tuple[Array, Params]:
        if mean_weight is None or outcome.weight is None:
            return outcome.loss, widest(grads)
        usual = count_rows(batch) * mean_weight
        factor = jnp.where(usual > 0, outcome.weight / usual, 1).astype(outcome.loss.dtype)
        return model.rescaled(factor, params, outcome.loss, widest(grads))  # type: ignore[no-any-return]

    def value_and_grad(params: Params) -> tuple[Array, Params]:
        params = cast_like(params, run.params)
        return counted(params, *model.backpropagate(params, batch, mode))

    outcome, grads = model.backpropagate(run.params, batch, mode)
    if optimizers.wants_each_example(run.opt_state):
        grads = _gradient_of_each_example(model, run.params, batch, mode, outcome.weight)
    value, grads = counted(run.params, outcome, grads)
    opt_state, params = run.opt_state, widest(run.params)
    if is_half:  # a state that the optimiser itself keeps in half precision stays so
        opt_state = cast_like(opt_state, fresh := fresh_state(params))
    if is_half and plan.version > 3:
        opt_state = optimizers.map_hyperparams(unrounded, opt_state, run.opt_state, fresh)
    params, opt_state = optimizers.update(
        plan.optimizer, opt_state, params, value, grads, value_and_grad
    )
    if is_half and plan.version > 3:  # to the nearest float, so that `unrounded` knows them again
        opt_state = optimizers.map_hyperparams(cast_like, opt_state, run.opt_state)
    if is_half:
        key = jax.random.fold_in(child_key(run.key, "rounding"), run.step)
        opt_state, params = rounded_like(key, (opt_state, params), (run.opt_state, run.params))
    loss, state, tally, _ = outcome
    state = cast_like(state, run.state)
    if optimizers.skips_non_finite(run.opt_state):  # then the batch leaves no other mark either
        nothing = run.state, optax.tree.zeros_like(tally)
        state, tally = jax.tree.map(
            partial(lax.select, all_finite((loss, state))), (state, tally), nothing
        )
    run = replace(run, params=params, opt_state=opt_state, state=state, step=run.step + 1)
    return run, widen(loss), tally


def take_step(plan: Plan, run: Run, batch: Batch, mean_weight: Any = None) -> tuple[Run, Tally]:
    """`update`, in the form that a scan takes."""
    run, _, tally = update(plan, run, batch, mean_weight)
    return run, tally


def take_epoch(plan: Plan, run: Run, data: Batch) -> tuple[Run, Tally]:
    """Use each example once: in whole batches, then the remainder as a shorter one."""
    count = count_examples("data", data)
    size, last = plan.batch_sizes(run, data)
    if count in (size, last):  # order makes no difference, so spare the copy
        run, tally = take_step(plan, run, data)
    else:
        run, tally = _take_steps(plan, run, data, epoch_order(run, count), size, last)
    return replace(run, epoch=run.epoch + 1), tally


def input_fault(plan: Plan, run: Run, data: Batch) -> Array:
    """NaN if an input is not finite, which `Tanh` or a frozen layer would hide, and else 0."""
    inputs = () if optimizers.skips_non_finite(run.opt_state) else plan.model.inputs("data", data)
    floats = filter(is_inexact, jax.tree.leaves(inputs))
    faults = [(jnp.isinf(a) if plan.model.allows_nan else ~jnp.isfinite(a)).any() for a in floats]
    return jnp.where(jnp.array(faults, bool).any(), jnp.nan, 0)


def is_sound(run: Run, tally: Tally) -> Array:
    """Whether the steps that led to `run` and `tally` stayed finite."""
    return all_finite((tally.sums["loss"], run.params, run.state))


def _take_steps(
    plan: Plan, run: Run, data: Batch, order: Array, size: int, last: int
) -> tuple[Run, Tally]:
    total = _total_weight(plan.model, size, run, data) if plan.version > 2 else None
    mean_weight = None if total is None else total / len(order)

    def rows(start: Array | int, length: int) -> Batch:
        chosen = slice_rows(order, start, length)
        return jax.tree.map(lambda a: a.at[chosen].get(mode="promise_in_bounds"), data)

    def plain(run: Run, first: int = 0) -> tuple[Run, Tally]:
        def step(run: Run, start: Array | int, length: int) -> tuple[Run, Tally]:
            run, tally = take_step(plan, run, rows(first + start, length), mean_weight)
            return run, jax.tree.map(jnp.atleast_1d, tally)

        scan = scan_for_steps(run.params, specs(data, size))
        run, tallies = scan_batches(step, run, len(order) - first, size, last, scan)
        return run, tallies.total()

    usual = optimizers.wants_only_a_gradient(run.opt_state)
    shortcut = usual and plan.model.gram_blocks(plan.optimizer, run.params, data, size)
    if not shortcut or len(order) - last < shortcut[1].steps * size:
        return plain(run)
    model, blocks = shortcut
    length = blocks.steps * size
    covered = (len(order) - last) // length * length

    def block(run: Run, start: Array) -> tuple[Run, Tally]:
        batches = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), rows(start, length))
        step = partial(take_step, Plan(model, blocks.optimizer, None), mean_weight=mean_weight)
        return blocks.take(step, run, batches)  # type: ignore[no-any-return]

    def in_blocks(run: Run) -> tuple[Run, Tally]:
        run, tallies = lax.scan(block, run, jnp.arange(0, covered, length))
        if covered == len(order):
            return run, tallies.total()
        run, rest = plain(run, covered)
        return run, jax.tree.map(jnp.add, tallies.total(), rest)

    jax.eval_shape(plain, run)  # the plain rules have the error messages
    return lax.platform_dependent(run, cpu=in_blocks, default=plain)  # type: ignore[no-any-return]


def _gradient_of_each_example(
    model: Model, params: Params, batch: Batch, mode: Mode, total: Array | None
) -> Params:
    """Stacked gradients, whose mean is the batch's."""
    count = count_examples("batch", batch)

    def gradient(example: Batch, key: Array) -> Params:
        alone = jax.tree.map(lambda a: a[None], example)
        outcome, grads = model.backpropagate(params, alone, replace(mode, key=key))
        if total is None or outcome.weight is None:
            return grads
        share = jnp.where(total > 0, count * outcome.weight / total, 1)
        return model.rescaled(share, params, outcome.loss, grads)[1]

    assert mode.key is not None
    return jax.vmap(gradient)(batch, jax.random.split(mode.key, count))


def _total_weight(model: Model, size: int | None, run: Run, data: Batch) -> Array | None:
    """Σw over the batches of `data`. `jit` drops all of the model that this does not need."""

    def weight(_: None, start: Array | int, length: int) -> tuple[None, Tree]:
        found = model.weight(run.params, slice_rows(data, start, length), step_mode(run))
        return None, None if found is None else found[None]

    count = count_rows(data)
    if model.by_hand or count <= (size or count):
        return model.weight(run.params, data, step_mode(run))
    weights = scan_batches(weight, None, count, size or count)[1]
    return None if weights is None else weights.sum()


def _obstacle(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    return freeze(model.obstacle(params, batch, mode))
