"""How to train, and the pure functions that do it."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

from jaxnet.core.arrays import as_batch
from jaxnet.core.batches import count_rows
from jaxnet.core.columns import columns_of, require_columns
from jaxnet.core.layer import Params
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import Tree, cast_like, is_inexact, is_traced
from jaxnet.core.validate import count_examples, require_count, require_finite
from jaxnet.objective import Batch
from jaxnet.train import optimizers
from jaxnet.train.data.checks import DataCheck
from jaxnet.train.devices.mesh import is_key
from jaxnet.train.objectives import AnyObjective, as_model
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan, input_fault, take_epoch, update


@dataclass(frozen=True)
class Descent:
    """How to train: an objective, an optax optimiser and a batch size.

    Like a function under `jit`, `step` and `epoch` read the objective and the optimiser once for
    each shape of batch. `fit` reads them on every call.

    Attributes:
        objective: An `Objective`, a `Stateful`, or any `(params, batch) -> (loss, grads)`.
        optimizer: An optax optimiser.
        batch_size: Examples per update. `None` is full-batch descent and 1 is stochastic.
    """

    objective: AnyObjective
    optimizer: optax.GradientTransformation
    _: KW_ONLY
    batch_size: int | None

    def __post_init__(self) -> None:
        as_model(self.objective)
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
        if isinstance(params, optax.LookaheadParams):
            raise TypeError(
                "params is a LookaheadParams, expected the parameters themselves; the run keeps "
                "the slow ones for you, as run.eval_params"
            )
        require_finite("params", params)
        # Weakly typed leaves would turn strong in training, and compile a second time.
        params = cast_like(params, params)
        state = as_model(self.objective).init_state(params) if state is None else state
        state = cast_like(state, state)
        opt_state = optimizers.init_state(self.optimizer, params)
        optimizers.require_usable(self.optimizer, opt_state, params, state)
        if self.batch_size is not None:  # how many steps an epoch has is not known yet
            optimizers.require_patient_plateau(self.optimizer, opt_state, params, steps=2)
        zero = jnp.zeros((), jnp.int32)
        return Run(params, cast_like(opt_state, opt_state), state, _typed(key), zero, zero)

    def step(self, run: Run, batch: Batch) -> tuple[Run, Array]:
        """One update on the whole of `batch`. Returns the new run and the loss before it."""
        check, step, _ = self._compiled
        return step(*_checked(check, "batch", run, batch))  # type: ignore[no-any-return]

    def epoch(self, run: Run, data: Batch) -> tuple[Run, Array]:
        """One shuffled pass over `data`. Returns the new run and the examples' mean loss."""
        check, _, epoch = self._compiled
        run, data = _checked(check, "data", run, data)
        steps = count_rows(data) // (self.batch_size or count_rows(data))
        optimizers.require_patient_plateau(self.optimizer, run.opt_state, run.params, steps)
        return epoch(run, data)  # type: ignore[no-any-return]

    @cached_property
    def _compiled(self) -> tuple[DataCheck, Jitted, Jitted]:
        plan = Plan(as_model(self.objective), self.optimizer, self.batch_size)
        return DataCheck(plan.model), Jitted(_step, plan), Jitted(_epoch, plan)


def require_run(run: Run) -> None:
    """Refuse anything but a single run."""
    if not isinstance(run, Run):
        raise TypeError(
            f"run is a {type(run).__name__}, expected a Run from descent.init(params, key)"
        )
    if getattr(run.epoch, "ndim", 0):
        raise ValueError(
            f"run is a stack of runs, of shape {run.epoch.shape}, expected one; "
            "train a stack with jax.vmap(descent.epoch, (0, None))"
        )


def _checked(check: DataCheck, name: str, run: Run, data: Batch) -> tuple[Run, Batch]:
    require_run(run)
    columns = require_columns(name, columns_of(data), run.columns)
    if columns != run.columns and not is_traced(run):  # a loop's carry must keep its form
        run = replace(run, columns=columns)
    data = as_batch(name, data)
    check(name, run.params, data, run.mode(train=True))
    return run, data


def _step(plan: Plan, run: Run, batch: Batch) -> tuple[Run, Array]:
    if count_examples("batch", batch) >= (plan.batch_size or 1):  # a shorter one may be the last
        plan.require_learning(run, batch)
    after, loss, _ = update(plan, run, batch)
    return after, loss + input_fault(plan, run, batch)


def _epoch(plan: Plan, run: Run, data: Batch) -> tuple[Run, Array]:
    run, tally = take_epoch(plan, run, data)
    return run, tally.means()["loss"] + input_fault(plan, run, data)


def _typed(key: Any) -> Array:
    """A key from `jax.random.key` or `jax.random.PRNGKey`, as the former."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.ndim:
        raise TypeError(f"key is {key!r}, expected one key such as jax.random.key(0)")
    return key  # type: ignore[no-any-return]
