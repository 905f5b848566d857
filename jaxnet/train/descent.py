"""Gradient descent: one step, and one epoch of steps."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import keystr

from jaxnet.core.autodiff import value_function
from jaxnet.core.layer import Mode, Params, child_key
from jaxnet.core.trees import Tree, cast_like, is_inexact, mismatch, widen
from jaxnet.core.validate import count_examples, require_count, require_finite
from jaxnet.fast.gram import gram_blocks
from jaxnet.objective import Batch, Objective
from jaxnet.train.devices import is_key, split_rows
from jaxnet.train.objectives import AnyObjective, as_objective, backpropagate, check_data
from jaxnet.train.run import Run
from jaxnet.train.shuffle import shuffled


@dataclass(frozen=True)
class Descent:
    """How to train: an objective, an optax optimiser and a batch size.

    Attributes:
        objective: An `Objective`, a `Stateful`, or any `(params, batch) -> (loss, grads)`.
        optimizer: Any optax optimiser. Reuse the object: a new one compiles anew.
        batch_size: Examples per update. `None` is full-batch descent and 1 is stochastic.
    """

    objective: AnyObjective
    optimizer: optax.GradientTransformation
    _: KW_ONLY
    batch_size: int | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", as_objective(self.objective))
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer is {self.optimizer!r}, expected an optax optimiser; "
                "a rate or a schedule goes inside one, as in optax.sgd(rate)"
            )
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)

    def init(self, params: Params, key: Array, state: Tree = None) -> Run:
        """A run at epoch 0. `state` defaults to the network's `init_state`."""
        for path, leaf in jax.tree.leaves_with_path(params):
            if not is_inexact(leaf):
                raise TypeError(
                    f"params{keystr(path)} is {getattr(leaf, 'dtype', type(leaf).__name__)}, "
                    "expected floats; split an Equinox model with eqx.partition first"
                )
        require_finite("params", params)
        if state is None and isinstance(self.objective, Objective):
            state = self.objective.net.init_state(params)
        # Weakly typed leaves would turn strong in training, and compile a second time.
        params, state = cast_like((params, state), (params, state))
        opt_state = self.optimizer.init(params)
        zero = jnp.zeros((), jnp.int32)
        return Run(params, cast_like(opt_state, opt_state), state, _typed(key), zero, zero)

    def step(self, run: Run, batch: Batch) -> tuple[Run, Array]:
        """One update on the whole of `batch`. Returns the new run and the loss before it."""
        self.check("batch", run, batch)
        return _compiled_step(self, run, batch)  # type: ignore[no-any-return]

    def epoch(self, run: Run, data: Batch) -> tuple[Run, Array]:
        """One shuffled pass over `data`. Returns the new run and the examples' mean loss."""
        self.check("data", run, data)
        return _compiled_epoch(self, run, data)  # type: ignore[no-any-return]

    def check(self, name: str, run: Run, data: Batch) -> int:
        """Count the examples in `data`, and refuse a run or data that cannot be trained on."""
        if not isinstance(run, Run):
            raise TypeError(
                f"run is a {type(run).__name__}, expected a Run from descent.init(params, key)"
            )
        if jnp.ndim(run.epoch):
            raise ValueError(
                f"run is a stack of runs, of shape {run.epoch.shape}, expected one; "
                "train a stack with jax.vmap(descent.epoch, (0, None))"
            )
        return check_data(name, self.objective, run.params, data, Mode(run.key, run.state, True))


def take_step(descent: Descent, run: Run, batch: Batch) -> tuple[Run, Array]:
    """θ ← θ + the optimiser's update for ∂J/∂θ."""
    expected = jax.eval_shape(descent.optimizer.init, run.params)
    if problem := mismatch("opt_state", run.opt_state, expected):
        raise ValueError(
            f"the run was made for another optimiser or other parameters: {problem}; "
            "start one with descent.init(run.params, key, run.state)"
        )
    batch = split_rows(batch)
    mode = Mode(jax.random.fold_in(child_key(run.key, "step"), run.step), run.state, train=True)

    def value_and_grad(params: Params) -> tuple[Array, Params]:
        (loss, _), grads = backpropagate(descent.objective, params, batch, mode)
        return loss, grads

    (loss, state), grads = backpropagate(descent.objective, run.params, batch, mode)
    updates, opt_state = optax.with_extra_args_support(descent.optimizer).update(
        grads,
        run.opt_state,
        run.params,
        value=loss,  # these three are for line searches and other optimisers that ask
        grad=grads,
        value_fn=value_function(value_and_grad),
    )
    run = replace(
        run,
        params=optax.apply_updates(run.params, updates),
        opt_state=cast_like(opt_state, run.opt_state),
        state=cast_like(state, run.state),
        step=run.step + 1,
    )
    return run, widen(loss)


def take_epoch(descent: Descent, run: Run, data: Batch) -> tuple[Run, Array]:
    """Use each example once: in whole batches, then the remainder as a shorter one."""
    count = count_examples("data", data)
    size = min(descent.batch_size or count, count)

    if size == count:  # order makes no difference, so spare the copy
        run, loss = take_step(descent, run, data)
    else:
        order = shuffled(jax.random.fold_in(child_key(run.key, "shuffle"), run.epoch), count)
        whole = count - count % size
        run, losses = _take_steps(descent, run, data, order[:whole].reshape(-1, size))
        loss = losses.mean() * (whole / count)
        if whole < count:
            run, last = take_step(descent, run, _gather(data, order[whole:]))
            loss += last * (1 - whole / count)
    return replace(run, epoch=run.epoch + 1), loss


def _take_steps(descent: Descent, run: Run, data: Batch, order: Array) -> tuple[Run, Array]:
    """One step for each row of `order`, and each step's loss."""

    def plain(run: Run, order: Array) -> tuple[Run, Array]:
        return lax.scan(lambda run, rows: take_step(descent, run, _gather(data, rows)), run, order)

    blocks = gram_blocks(descent.objective, descent.optimizer, run.params, data, order.shape[1])
    if blocks is None:
        return plain(run, order)
    step = partial(take_step, Descent(blocks.objective, blocks.optimizer, batch_size=None))

    def in_blocks() -> tuple[Run, Array]:
        whole = len(order) - len(order) % blocks.steps
        grouped = order[:whole].reshape(-1, blocks.steps, order.shape[1])
        new, losses = lax.scan(
            lambda r, rows: blocks.take(step, r, _gather(data, rows)), run, grouped
        )
        new, rest = plain(new, order[whole:])
        return new, jnp.append(losses, rest)

    jax.eval_shape(plain, run, order)  # the plain rules have the error messages
    return lax.platform_dependent(cpu=in_blocks, default=partial(plain, run, order))  # type: ignore[no-any-return]


def _gather(data: Batch, rows: Array) -> Batch:
    return jax.tree.map(lambda a: a.at[rows].get(mode="promise_in_bounds"), data)


_compiled_step = jax.jit(take_step, static_argnums=0)
_compiled_epoch = jax.jit(take_epoch, static_argnums=0)


def _typed(key: Any) -> Array:
    """A key from `jax.random.key` or `jax.random.PRNGKey`, as the former."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.ndim:
        raise TypeError(f"key is {key!r}, expected one key such as jax.random.key(0)")
    return key  # type: ignore[no-any-return]
