"""How much sooner does L-BFGS train the network of Andrew Ng's course than plain descent?"""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import jaxnet as jn
from experiments import style
from experiments.data import digits
from experiments.sweep import accuracy, best_rate, seed_keys, sweep

START = jn.symmetric_uniform(0.12)
NET = jn.chain(jn.Dense(25, w_init=START), jn.Sigmoid(), jn.Dense(10, w_init=START))
RATES, SEEDS, STEPS = np.array([1.0, 2, 3, 4]), 3, 400


def main() -> None:
    """Check the gradient, then minimise in three ways from the same three starts, with λ = 1."""
    (x, y), test = digits()
    data = x, np.eye(10, dtype=np.float32)[y]
    objective = jn.Objective(NET, jn.SigmoidCrossEntropy(), l2=1 / len(x))
    starts = [NET.init(key, x[:1]) for key in seed_keys(SEEDS)]
    print(jn.check_objective(objective, starts[0], (x[:8], data[1][:8])))
    data = jax.device_put(data)

    def measure(params: Any) -> Any:
        return objective(params, data), 100 * accuracy(NET, params, test)

    costs, right = sweep(
        objective, data, measure, rates=RATES, seeds=SEEDS, epochs=STEPS, batch_size=None
    )
    best, measured = best_rate(costs[..., -1]), jax.jit(measure)
    steps = np.arange(1, STEPS + 1)
    descent = [np.c_[steps, c[1:], r[1:]] for c, r in zip(costs[best], right[best], strict=True)]

    def by_minimize(params: Any) -> Any:
        limits = [1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 64, 128, STEPS]
        ends = [jn.minimize(objective, params, data, max_iter=limit) for limit in limits]
        return np.array([[end.evaluations, *measured(end.params)] for end in ends])

    def by_scipy(params: Any) -> Any:
        fun, theta, unravel = jn.cost_function(objective, params, data)
        tried, marks = [], []

        def counted(theta: np.ndarray) -> Any:
            tried.append(theta)
            return fun(theta)

        def mark(theta: np.ndarray) -> None:
            marks.append([len(tried), *measured(unravel(theta))])

        options: Any = {"maxiter": STEPS}
        scipy.optimize.minimize(
            counted, theta, jac=True, method="L-BFGS-B", callback=mark, options=options
        )
        return np.array(marks)

    methods = {
        "jaxnet's minimize": list(map(by_minimize, starts)),
        "SciPy's L-BFGS-B": list(map(by_scipy, starts)),
        f"descent at its best rate, {RATES[best]:g}": descent,
    }
    figure, (cost, tested) = plt.subplots(1, 2)
    rows = []
    for (name, runs), colour, line in zip(
        methods.items(), style.COLOURS, style.LINES, strict=False
    ):
        for seed, run in enumerate(runs):
            cost.semilogx(*run.T[:2], line, color=colour, lw=1.2, label=None if seed else name)
            tested.semilogx(*run.T[::2], line, color=colour, lw=1.2)
        count, value, percent = np.median([run[-1] for run in runs], 0)
        early = np.median([np.interp(60, *run.T[:2]) for run in runs])
        rows.append([name, f"{early:.3f}", int(count), f"{value:.4f}", f"{percent:.1f}%"])
    cost.set(xlabel="gradient evaluations", ylabel="cost J", title="Cost, 3 seeds", ylim=0)
    cost.legend(loc="lower left")
    tested.set(xlabel="gradient evaluations", ylabel="test accuracy, %", title="Accuracy")
    style.table(["", "cost at 60", "evaluations", "last cost", "test accuracy"], rows)
    end = jn.minimize(objective, starts[0], data, max_iter=5000)
    print(f"Left to run: {end.reason} after {end.iterations} iterations, at {end.value:.4f}.")
    style.save(figure, "lbfgs")


if __name__ == "__main__":
    main()
