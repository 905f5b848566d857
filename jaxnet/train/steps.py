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
from jaxnet.core.trees import Tree, all_finite, cast_like, mismatch, widen
from jaxnet.core.validate import count_examples
from jaxnet.objective import Batch
from jaxnet.train import optimizers
from jaxnet.train.data.shuffle import epoch_order
from jaxnet.train.devices.mesh import split_rows
from jaxnet.train.metrics import Tally
from jaxnet.train.models import Model
from jaxnet.train.run import Run


@dataclass(frozen=True)
class Plan:
    """A `Descent` and its metrics, as training uses them.

    Attributes:
        version: That of the stored run to reproduce. Version 1 joined no last batch to the one
            before, and validated at the training parameters.
    """

    model: Model
    optimizer: Any
    batch_size: int | None
    version: int = 2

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

    @cached_property
    def _obstacle(self) -> Jitted:
        return Jitted(_obstacle, self.model)


def step_mode(run: Run) -> Mode:
    """The mode of the run's next step."""
    return Mode(jax.random.fold_in(child_key(run.key, "step"), run.step), run.state, train=True)


def update(plan: Plan, run: Run, batch: Batch) -> tuple[Run, Array, Tally]:
    """θ ← θ + the optimiser's update for ∂J/∂θ. The loss and the tally are from before it."""
    expected = jax.eval_shape(partial(optimizers.init_state, plan.optimizer), run.params)
    if problem := mismatch("opt_state", run.opt_state, expected):
        raise ValueError(
            f"the run was made for another optimiser or other parameters: {problem}; "
            "start one with descent.init(run.params, key, run.state)"
        )
    batch, mode = split_rows(batch), step_mode(run)

    def value_and_grad(params: Params) -> tuple[Array, Params]:
        outcome, grads = plan.model.backpropagate(params, batch, mode)
        return outcome.loss, grads

    (loss, state, tally), grads = plan.model.backpropagate(run.params, batch, mode)
    if optimizers.wants_each_example(run.opt_state):
        grads = _gradient_of_each_example(plan.model, run.params, batch, mode)
    params, opt_state = optimizers.update(
        plan.optimizer, run.opt_state, run.params, loss, grads, value_and_grad
    )
    state = cast_like(state, run.state)
    if optimizers.skips_non_finite(run.opt_state):  # then the batch leaves no other mark either
        nothing = run.state, optax.tree.zeros_like(tally)
        state, tally = jax.tree.map(
            partial(lax.select, all_finite((loss, state))), (state, tally), nothing
        )
    run = replace(run, params=params, opt_state=opt_state, state=state, step=run.step + 1)
    return run, widen(loss), tally


def take_step(plan: Plan, run: Run, batch: Batch) -> tuple[Run, Tally]:
    """`update`, in the form that a scan takes."""
    run, _, tally = update(plan, run, batch)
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


def is_sound(run: Run, tally: Tally) -> Array:
    """Whether the steps that led to `run` and `tally` stayed finite."""
    return all_finite((tally.sums["loss"], run.params, run.state))


def _take_steps(
    plan: Plan, run: Run, data: Batch, order: Array, size: int, last: int
) -> tuple[Run, Tally]:
    def rows(start: Array | int, length: int) -> Batch:
        chosen = slice_rows(order, start, length)
        return jax.tree.map(lambda a: a.at[chosen].get(mode="promise_in_bounds"), data)

    def plain(run: Run, first: int = 0) -> tuple[Run, Tally]:
        def step(run: Run, start: Array | int, length: int) -> tuple[Run, Tally]:
            run, tally = take_step(plan, run, rows(first + start, length))
            return run, jax.tree.map(jnp.atleast_1d, tally)

        run, tallies = scan_batches(step, run, len(order) - first, size, last)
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
        return blocks.take(partial(take_step, Plan(model, blocks.optimizer, None)), run, batches)  # type: ignore[no-any-return]

    def in_blocks(run: Run) -> tuple[Run, Tally]:
        run, tallies = lax.scan(block, run, jnp.arange(0, covered, length))
        if covered == len(order):
            return run, tallies.total()
        run, rest = plain(run, covered)
        return run, jax.tree.map(jnp.add, tallies.total(), rest)

    jax.eval_shape(plain, run)  # the plain rules have the error messages
    return lax.platform_dependent(run, cpu=in_blocks, default=plain)  # type: ignore[no-any-return]


def _gradient_of_each_example(model: Model, params: Params, batch: Batch, mode: Mode) -> Params:
    """Stacked gradients, whose mean is the batch's."""
    count, total = count_examples("batch", batch), model.weight(batch)

    def gradient(example: Batch, key: Array) -> Params:
        alone = jax.tree.map(lambda a: a[None], example)
        _, grads = model.backpropagate(params, alone, replace(mode, key=key))
        share = jnp.where(total > 0, count * model.weight(alone) / total, 1)
        return cast_like(optax.tree.scale(share, grads), grads)

    assert mode.key is not None
    return jax.vmap(gradient)(batch, jax.random.split(mode.key, count))


def _obstacle(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    return freeze(model.obstacle(params, batch, mode))
