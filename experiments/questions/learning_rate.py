"""At what learning rate does descent on linear regression stop converging?

The loss is quadratic, with Hessian H = (2/m)·XᵀX. A step multiplies the error along an
eigenvector by 1 − ηλ, so it oscillates above η = 1/λₘₐₓ and diverges above 2/λₘₐₓ.
"""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn
from experiments import style
from experiments.sweep import sweep

OBJECTIVE = jn.Objective(jn.Dense(1, w_init=jax.nn.initializers.zeros), jn.MeanSquaredError())
SHARES = np.arange(1, 121) / 100  # of the limit
SHOWN = {"too small": 0.02, "good": 0.5, "oscillating": 0.97, "diverging": 1.03}
STEPS = 40


def main() -> None:
    """Fit a straight line by full-batch descent at 120 rates."""
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, (100, 1))
    y = 2 * x[:, 0] - 1 + rng.normal(0, 0.5, 100)
    design = np.c_[x, np.ones(100)]
    best = np.linalg.lstsq(design, y)[0]
    curvatures, directions = np.linalg.eigh(2 / len(x) * design.T @ design)
    limit = 2 / curvatures.max()
    rates = SHARES * limit

    def measure(params: Any) -> Any:
        return OBJECTIVE(params, (x, y)), params["w"][0, 0]

    with jax.enable_x64(True):
        found = sweep(
            OBJECTIVE, (x, y), measure, rates=rates, seeds=1, epochs=STEPS, batch_size=None
        )
    excess, slopes = found[0][:, 0] - np.mean((design @ best - y) ** 2), found[1][:, 0]
    theory = (1 - rates[:, None] * curvatures) ** (2 * STEPS) @ (
        curvatures / 2 * (best @ directions) ** 2
    )

    figure, (path, loss, ends) = plt.subplots(1, 3, figsize=(style.WIDTH, 3.6))
    rows = []
    for (name, share), line in zip(SHOWN.items(), style.LINES, strict=True):
        i = int(abs(SHARES - share).argmin())
        path.plot(slopes[i, :16], line, lw=1.4, label=f"{name}, η = {rates[i]:.3f}")
        loss.semilogy(excess[i], line)
        rows.append([name, rates[i], share, excess[i, -1], theory[i]])
    path.axhline(best[0], color=style.GREY, lw=0.8, zorder=0)
    path.set(xlabel="step", ylabel="slope of the line", title="A parameter")
    loss.set(xlabel="step", ylabel="loss above the minimum", title="The loss")
    figure.legend(loc="outside lower center", ncols=4)
    ends.semilogy(rates[::3], excess[::3, -1], "o", color=style.PURPLE, ms=4, label="measured")
    ends.semilogy(rates, theory, color=style.BLACK, lw=1, label="theory")
    ends.axvline(limit, color=style.GREY, ls="--", lw=1, label="limit 2/λmax")
    ends.set(xlabel="rate η", ylabel="loss above the minimum", title=f"After {STEPS} steps")
    ends.legend(loc="upper left")

    style.table(["", "rate", "of the limit", f"excess loss at step {STEPS}", "theory"], rows)
    rising = excess[:, -1] > 1.001 * excess[:, -2]
    print(
        f"Theory's limit is {limit:.4f}. The least rate whose loss rises is {rates[rising][0]:.4f}."
    )
    print(f"The fastest rate is {SHARES[excess[:, -1].argmin()]:.2f} of the limit.")
    style.save(figure, "learning_rate")


if __name__ == "__main__":
    main()
