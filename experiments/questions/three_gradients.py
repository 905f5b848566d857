"""Do hand, automatic and numerical gradients agree, and what does each cost?"""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxnet as jn
from experiments import style
from experiments.data import digits

LAYERS = [
    *(jn.Dense(3), jn.Conv(3, 3), jn.Flatten(), jn.Residual(jn.Dense(3))),
    *(jn.Relu(), jn.LeakyRelu(0.1), jn.Gelu(), jn.Sigmoid(), jn.Tanh(), jn.Softmax()),
    *(jn.MaxPool(2), jn.MeanPool(2), jn.PyramidPool((1, 2))),
    *(jn.Dropout(0.5), jn.BatchNorm(), jn.LayerNorm()),
]
WIDTHS = (1, 4, 16, 64, 256)


def gaps(layer: jn.Layer) -> list[float]:
    """How far the automatic and the numerical gradient lie from the hand rule's, in float64."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = rng.normal(size=(2, 4, 4, 3))
    params = jax.tree.map(lambda p: rng.normal(size=p.shape), jax.eval_shape(layer.init, key, x))
    mode = jn.Mode(key, layer.init_state(params), train=True)
    weights = rng.normal(size=jax.eval_shape(layer, params, x, mode).shape)
    theta, unravel = ravel_pytree((params, x))

    def scalar(apply: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda theta: (weights * apply(*unravel(theta), mode)).sum()

    hand = np.asarray(jax.jit(jax.grad(scalar(jn.custom_vjp(layer))))(theta))
    automatic = jax.jit(jax.grad(scalar(layer)))(theta)
    numerical = jn.numerical_grad(scalar(layer), theta, eps=1e-4)
    return [
        abs(hand - np.asarray(other)).max() / abs(hand).max() for other in (automatic, numerical)
    ]


def costs(width: int, batch: Any) -> list[float]:
    """The number of parameters, then the milliseconds that each gradient takes once compiled."""
    net = jn.chain(jn.Dense(width), jn.Tanh(), jn.Dense(10))
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy())
    params = net.init(jax.random.key(0), batch[0])

    def milliseconds(gradient: Any, repeat: int) -> float:
        f = jax.jit(gradient)
        return 1e3 * min(
            timeit.repeat(lambda: jax.block_until_ready(f(params)), number=1, repeat=repeat)
        )

    loss = partial(objective, batch=batch)
    return [
        sum(leaf.size for leaf in jax.tree.leaves(params)),
        milliseconds(partial(objective.grad, batch=batch), 200),
        milliseconds(jax.grad(loss), 200),
        milliseconds(partial(jn.numerical_grad, loss, eps=1e-2), 3),
    ]


def main() -> None:
    """Compare the gradients of every layer, then time those of 64-n-10 networks on 64 digits."""
    with jax.enable_x64(True):
        found = {type(layer).__name__: gaps(layer) for layer in LAYERS}
    style.table(["layer", "automatic", "numerical"], ([name, *row] for name, row in found.items()))
    (x, y), _ = digits()
    timed = [costs(width, jax.device_put((x[:64], y[:64]))) for width in WIDTHS]
    style.table(
        ["parameters", "hand, ms", "automatic, ms", "numerical, ms", "numerical / hand"],
        ([*row, f"{row[3] / row[1]:,.0f}"] for row in timed),
    )

    figure, (agreement, cost) = plt.subplots(1, 2, figsize=(style.WIDTH, 4.4))
    automatic, numerical = np.array(list(found.values())).T
    agreement.plot(automatic, list(found), "s", color=style.ORANGE)
    agreement.plot(numerical, list(found), "^", color=style.GREEN)
    agreement.set_xscale("symlog", linthresh=1e-16, linscale=2)
    agreement.set(xlim=(-5e-17, 1e-7), xticks=[0, 1e-16, 1e-14, 1e-12, 1e-10, 1e-8])
    agreement.set(xlabel="relative gap to the hand rule", title="Agreement in float64")
    agreement.invert_yaxis()
    sizes, *times = np.array(timed).T
    names = ["hand", "automatic", "numerical (two-sided)"]
    for name, marker, milliseconds in zip(names, ["o-", "s--", "^-."], times, strict=True):
        cost.loglog(sizes, milliseconds, marker, label=name)
    cost.set(xlabel="parameters", ylabel="milliseconds a gradient", title="Cost in float32")
    cost.legend()
    style.save(figure, "three_gradients")


if __name__ == "__main__":
    main()
