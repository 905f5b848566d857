"""The time to check a 400-25-10 sigmoid network's 10,285 gradients on 100 examples, in float64."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.flatten_util import ravel_pytree

import jaxnet as jn
from experiments.speed.race import Contender

START, STEP = jn.symmetric_uniform(0.12), 1e-4
NET = jn.chain(jn.Dense(25, w_init=START), jn.Sigmoid(), jn.Dense(10, w_init=START))


def checkers() -> dict[str, Contender]:
    """Three checks of the same gradient, each of which raises if it is wrong. Needs float64."""
    rng = np.random.default_rng(0)
    data = rng.random((100, 400)), np.eye(10)[rng.integers(10, size=100)]
    batch, params = jax.device_put(data), NET.init(jax.random.key(0), data[0])
    objective = jn.Objective(NET, jn.SigmoidCrossEntropy())
    leaves = [params[layer][name] for layer in ("dense_0", "dense_1") for name in "wb"]
    flat, unravel = ravel_pytree(leaves)

    @jax.jit
    def cost(theta: Array, x: Array, t: Array) -> Array:
        w1, b1, w2, b2 = unravel(theta)
        z = jax.nn.sigmoid(x @ w1 + b1) @ w2 + b2
        return jnp.sum(jax.nn.softplus(z) - t * z) / len(x)

    def loop() -> None:
        theta, slopes = np.array(flat), np.zeros(len(flat))
        for i, entry in enumerate(theta.tolist()):
            for sign in (1, -1):
                theta[i] = entry + sign * STEP
                slopes[i] += sign * float(cost(theta, *batch)) / (2 * STEP)
            theta[i] = entry
        np.testing.assert_allclose(slopes, jax.grad(cost)(flat, *batch), atol=1e-8)

    x, t = map(torch.from_numpy, data)
    tensors = [torch.tensor(np.array(leaf), requires_grad=True) for leaf in leaves]

    def torch_cost(w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        z = torch.sigmoid(x @ w1 + b1) @ w2 + b2
        return (torch.nn.functional.softplus(z) - t * z).sum() / len(x)

    return {
        "check_objective": Contender(lambda: jn.check_objective(objective, params, batch), 1),
        "loop over a jitted cost": Contender(loop, 1),
        "gradcheck": Contender(lambda: torch.autograd.gradcheck(torch_cost, tensors, eps=STEP), 1),
    }
