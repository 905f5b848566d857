"""Full-batch minimisation: compiled L-BFGS, and a cost function for SciPy's optimisers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import keystr

from jaxnet.core.arrays import as_batch
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import is_traced, widen
from jaxnet.core.validate import require_count, require_finite, require_number
from jaxnet.objective import Batch
from jaxnet.train.data.checks import DataCheck, explain_non_finite
from jaxnet.train.lbfgs.stopping import CONVERGED, REASONS, lbfgs
from jaxnet.train.models import Model
from jaxnet.train.objectives import AnyObjective, as_model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Minimum:
    """Where `minimize` stopped, and why.

    Attributes:
        params: The parameters that it reached.
        value: The objective there.
        grads: The gradient there.
        iterations: How many line searches it made.
        evaluations: How many times it computed the value and the gradient.
        converged: Whether the gradient is zero, as `minimize` defines it.
        status: `reason` as a number from 0 to 3, for use under `jit`.
    """

    params: Params
    value: Array
    grads: Params
    iterations: Array
    evaluations: Array
    converged: Array
    status: Array

    @property
    def reason(self) -> Any:
        """Why it stopped, or a list of reasons after `vmap`.

        - "converged";
        - "max_iter": the iterations ran out;
        - "stalled": the gradient is not zero, yet no step along it lowers the value. The gradient
          is wrong, the objective has a kink, or the problem needs more digits than the dtype has;
        - "non-finite": the start, or every step onward, gives NaN or infinity.
        """
        return np.array(REASONS)[np.asarray(self.status)].tolist()


def minimize(
    objective: AnyObjective,
    params: Params,
    batch: Batch,
    *,
    max_iter: int,
    tol: float | None = None,
    mode: Mode = Mode(),
) -> Minimum:
    """Minimise by L-BFGS with a line search, in one compiled loop. It works under `jit` and `vmap`.

    It has converged when the value has stopped falling and every entry of the gradient is zero.
    Zero means below `tol` and below `tol` times that entry's usual size, or else lost in
    rounding. So neither a plateau nor a tiny scale passes for a minimum.

    Args:
        objective: Whatever `Descent` takes. An `Objective` is driven by its hand rules alone.
        params: Where to start.
        batch: All the data.
        max_iter: The most iterations to make.
        tol: By default the square root of the dtype's precision: 3e-4 in float32, 1e-8 in float64.
        mode: The same for every evaluation, so a dropout mask and the state stay fixed.
    """
    require_count("max_iter", max_iter, least=0)
    if tol is not None:
        require_number("tol", tol, least=0)
    model, batch = _checked(objective, params, batch, mode)
    found: Minimum = Jitted(_minimize, model)(params, batch, mode, min(max_iter, 2**31 - 1), tol)
    if not is_traced(found.value) and not math.isfinite(found.value):
        explain_non_finite("batch", model, params, batch, mode)
    return found


def cost_function(
    objective: AnyObjective, params: Params, batch: Batch, mode: Mode = Mode()
) -> tuple[Callable[[Any], tuple[float, np.ndarray]], np.ndarray, Callable[[Any], Params]]:
    """`(fun, theta, unravel)`, for `scipy.optimize.minimize(fun, theta, jac=True)`.

    `theta` is `ravel_pytree`'s vector as NumPy float64, and `fun(theta)` gives the cost and the
    gradient likewise. They are computed in the dtype of `params`, which `unravel(theta)` restores.
    """
    model, batch = _checked(objective, params, batch, mode)
    require_finite("batch", model.inputs("batch", batch))
    params, batch = jax.device_put((params, batch))
    start, cost = _raveled(params), Jitted(_cost, model)

    def vector(theta: Any) -> np.ndarray:
        if np.shape(theta) not in (start.shape, (start.size, 1)):
            raise ValueError(f"theta has shape {np.shape(theta)}, expected {start.shape}")
        return np.asarray(theta, start.dtype).ravel()

    def fun(theta: Any) -> tuple[float, np.ndarray]:
        value, grad = cost(params, batch, mode, vector(theta))
        return float(value), np.array(grad, np.float64)

    return fun, np.array(start, np.float64), lambda theta: _unraveled(vector(theta), params)


def _checked(
    objective: AnyObjective, params: Params, batch: Batch, mode: Mode
) -> tuple[Model, Batch]:
    model, batch = as_model(objective), as_batch("batch", batch)
    if not (leaves := jax.tree.leaves_with_path(params)):
        raise ValueError("params holds no arrays, expected something to minimise over")
    for path, leaf in leaves:
        dtype = getattr(leaf, "dtype", type(leaf))
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"params{keystr(path)} is {dtype}, expected real floats")
    require_finite("params", params)
    if model.inputs("batch", batch) is not None:  # a function may need no data
        DataCheck(model)("batch", params, batch, mode)
    return model, batch


def _raveled(tree: Params) -> Array:
    return widen(ravel_pytree(tree)[0])


def _unraveled(theta: Any, like: Params) -> Params:
    flat, unravel = ravel_pytree(like)
    return unravel(jnp.asarray(theta, flat.dtype))


def _cost(
    model: Model, like: Params, batch: Batch, mode: Mode, theta: Array
) -> tuple[Array, Array]:
    with _exact_matmuls():
        outcome, grads = model.backpropagate(_unraveled(theta, like), batch, mode)
    return jnp.asarray(outcome.loss, theta.dtype), _raveled(grads).astype(theta.dtype)


def _exact_matmuls() -> Any:
    """Unless the user has chosen, no TF32 or bfloat16: their rounding stalls a line search."""
    return jax.default_matmul_precision(
        jax.config.values["jax_default_matmul_precision"] or "highest"
    )


def _minimize(
    model: Model, params: Params, batch: Batch, mode: Mode, max_iter: Array, tol: Any
) -> Minimum:
    cost = jax.jit(partial(_cost, model, params, batch, mode))
    with _exact_matmuls():
        search, status = lbfgs(cost, _raveled(params), max_iter, tol)
    return Minimum(
        params=_unraveled(search.theta, params),
        value=search.value,
        grads=_unraveled(search.grad, params),
        iterations=search.iterations,
        evaluations=search.evaluations,
        converged=status == CONVERGED,
        status=status,
    )
