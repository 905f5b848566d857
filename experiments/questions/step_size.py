"""How does a finite difference's error depend on its step, and which step does jaxnet pick?"""

from collections.abc import Callable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes

import jaxnet as jn
from experiments import style
from experiments.data import digits

NET = jn.chain(jn.Dense(4), jn.Tanh(), jn.Dense(10))
OBJECTIVE = jn.Objective(NET, jn.SoftmaxCrossEntropy())
STEPS = 10.0 ** np.arange(-11, 0.5, 0.5)


def study(axes: Axes, f: Callable[[Any], Any], theta: Any, exact: np.ndarray) -> None:
    """Print and draw the errors in the dtype of `theta`."""

    def size(gap: Any) -> Any:
        return np.linalg.norm(gap, axis=-1) / np.linalg.norm(exact)

    def both(eps: Any) -> Any:
        return [jn.numerical_grad(f, theta, eps=eps, sides=sides) for sides in (1, 2)]

    rows: list[list[object]] = []
    found = jax.device_get(jax.lax.map(both, STEPS.astype(theta.dtype)))
    for name, line, errors in zip(
        ["one-sided", "two-sided"], ["--", "-"], size(found - exact), strict=True
    ):
        axes.loglog(STEPS, errors, line, label=name)
        straight = (STEPS > 0.03) & (STEPS < 0.4)
        slope = np.polyfit(np.log(STEPS[straight]), np.log(errors[straight]), 1)[0]
        textbook = errors[abs(STEPS - 1e-4).argmin()]
        rows.append([name, slope, STEPS[errors.argmin()], errors.min(), textbook])
    style.table([str(theta.dtype), "slope", "best step", "error there", "error at 1e-4"], rows)

    functions, rows = {"jaxnet": f}, []
    if theta.dtype == np.float32:  # jaxnet would switch to float64, unless `f` does not let it
        functions["jaxnet, held to float32"] = lambda t: np.float32(f(np.array(t, np.float32)))
    for (name, function), marker in zip(functions.items(), "*D", strict=False):
        estimate = jn.numerical_estimate(function, theta)
        step, error = np.median(estimate.step), size(estimate.slope - exact)
        axes.plot(step, error, marker, ms=13 if marker == "*" else 7, label=name)
        rows.append([name, step, error, size(estimate.bound)])
    style.table([str(theta.dtype), "median step", "error", "its own bound"], rows)
    axes.axvline(1e-4, color=style.GREY, ls=":", lw=1.2, label="ε = 1e-4")
    axes.set(xlabel="step ε", title=str(theta.dtype))


def main() -> None:
    """Differentiate a 64-4-10 tanh network's loss on 16 digits, against hand rules in float64."""
    (x, y), _ = digits()
    batch = x[:16], y[:16]
    theta, unravel = ravel_pytree(NET.init(jax.random.key(0), x[:1]))
    f = jax.jit(lambda theta: OBJECTIVE(unravel(theta), batch))
    figure, (single, double) = plt.subplots(1, 2, sharey=True)
    with jax.enable_x64(True):
        wide = theta.astype("float64")
        exact = np.asarray(ravel_pytree(jax.jit(OBJECTIVE.grad)(unravel(wide), batch))[0])
        study(double, f, wide, exact)
    study(single, f, theta, exact)
    single.set_ylabel("relative error of the gradient")
    single.legend(loc="lower left")
    style.save(figure, "step_size")


if __name__ == "__main__":
    main()
