"""Ordinary programs on published libraries, each with a sound form and a faulty one.

Every program applies one hand-written rule, `bend`, as deep inside the library's machinery as a
user's code can get. In the faulty form its gradient is a fifth too large. A library is imported
only when its program is built.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxnet as jn
from experiments import style

Bend = Callable[[Array], Array]
Built = tuple[Callable[..., Array], tuple[Any, ...]]

CULPRIT = "bend"


@dataclass(frozen=True)
class Program:
    """`parts(library, bend)` gives a scalar function and its arguments."""

    library: str
    parts: Callable[[Any, Bend], Built]

    @property
    def name(self) -> str:
        return self.parts.__name__

    def build(self, faulty: bool) -> Built:
        """The function and its arguments."""

        @jax.custom_jvp  # Solvers differentiate their user's function in both modes.
        def bend(x: Array) -> Array:
            return x + jnp.sin(x) / 2

        bend.defjvps(lambda dx, _, x: (1.2 if faulty else 1) * (1 + jnp.cos(x) / 2) * dx)
        return self.parts(import_module(self.library), bend)


PROGRAMS: list[Program] = []


def on(library: str) -> Callable[[Callable[[Any, Bend], Built]], None]:
    """Register a program on this library."""
    return lambda parts: PROGRAMS.append(Program(library, parts))


def normal(seed: int, *shape: int) -> Array:
    """Seeded float32 numbers."""
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def _pendulum(diffrax: Any, bend: Bend, **options: Any) -> Built:
    def field(_: Any, state: Array, friction: Array) -> Array:
        return jnp.stack([state[1], -bend(state[0]) - friction * state[1]])

    def energy(start: Array, friction: Array) -> Array:
        term, times = diffrax.ODETerm(field), diffrax.SaveAt(ts=jnp.array([0.7, 1.5]))
        solution = diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 1.5, 0.25, start, friction, saveat=times, **options
        )
        return jnp.square(solution.ys).sum()

    return energy, (jnp.array([0.9, -0.2]), jnp.float32(0.3))


@on("diffrax")
def pendulum_by_checkpoints(diffrax: Any, bend: Bend) -> Built:
    return _pendulum(diffrax, bend, stepsize_controller=diffrax.PIDController(1e-4, 1e-6))


@on("diffrax")
def pendulum_through_buffers(diffrax: Any, bend: Bend) -> Built:
    return _pendulum(diffrax, bend, adjoint=diffrax.DirectAdjoint(), max_steps=16)


@on("jax.experimental.ode")
def cooling_by_the_adjoint_equation(ode: Any, bend: Bend) -> Built:
    def heat(start: Array, rate: Array) -> Array:
        path = ode.odeint(lambda y, t, k: t - k * bend(y), start, jnp.array([0, 0.5, 2]), rate)
        return jnp.log1p(path**2).sum()

    return heat, (jnp.array([2.0, 0.5, -1]), jnp.float32(0.8))


@on("optimistix")
def equilibrium_layer(optimistix: Any, bend: Bend) -> Built:
    def output(weights: Array) -> Array:
        def update(h: Array, weights: Array) -> Array:
            return jnp.tanh(bend(weights @ h + 0.5))

        solver = optimistix.FixedPointIteration(rtol=1e-5, atol=1e-5)
        return jnp.sum(optimistix.fixed_point(update, solver, jnp.zeros(3), weights).value ** 3)

    return output, (normal(1, 3, 3) / 5,)


@on("lineax")
def least_squares_by_qr(lineax: Any, bend: Bend) -> Built:
    def size(design: Array, targets: Array) -> Array:
        operator = lineax.MatrixLinearOperator(bend(design))
        return jnp.abs(lineax.linear_solve(operator, targets, lineax.QR()).value).sum()

    return size, (normal(2, 6, 3), normal(3, 6))


@on("jax.scipy.linalg")
def gaussian_process(linalg: Any, bend: Bend) -> Built:
    def misfit(places: Array, heights: Array) -> Array:
        gaps = bend(places)[:, None] - bend(places)
        covariance = jnp.exp(-(gaps**2)) + jnp.eye(len(places)) / 4
        fit = heights @ linalg.solve(covariance, heights, assume_a="pos")
        return jnp.asarray(fit + jnp.linalg.slogdet(covariance)[1])

    return misfit, (normal(4, 5), normal(5, 5))


@on("ott")
def transport_cost(ott: Any, bend: Bend) -> Built:
    def cost(sources: Array) -> Array:
        geometry = ott.geometry.pointcloud.PointCloud(bend(sources), normal(7, 3, 2), epsilon=1.0)
        return jnp.sum(ott.solvers.linear.solve(geometry, threshold=1e-4).matrix ** 2)

    return cost, (normal(6, 4, 2) / 2,)


@on("numpyro.distributions")
def log_likelihood(distributions: Any, bend: Bend) -> Built:
    def total(logits: Array) -> Array:
        counts = distributions.Binomial(9, logits=bend(logits)).log_prob(jnp.array([0, 4, 9]))
        return jnp.sum(counts + distributions.Beta(jnp.exp(logits), 2.0).log_prob(0.3))

    return total, (normal(8, 3),)


@on("flax.linen")
def recurrent_network(linen: Any, bend: Bend) -> Built:
    model, inputs = linen.RNN(linen.GRUCell(4, activation_fn=bend)), normal(9, 2, 5, 3)
    params = model.init(jax.random.key(0), inputs)
    return lambda params: linen.relu(model.apply(params, inputs)).mean(), (params,)


@on("equinox")
def guarded_network(equinox: Any, bend: Bend) -> Built:
    def loss(model: Any) -> Array:
        outputs = jax.vmap(model)(normal(10, 5, 3))
        return jnp.var(equinox.error_if(outputs, jnp.isnan(outputs), "the outputs hold NaN"))

    return loss, (equinox.nn.MLP(3, 2, 4, 2, bend, key=jax.random.key(1)),)


def blamed(report: jn.Report) -> set[str]:
    """The names of the rules that a report calls wrong."""
    return {row.rule.partition(" at ")[0] for row in report.rows if row.verdict == "wrong"}


def score(programs: list[Program]) -> None:
    """Print what `audit` and `check_vjp` say of both forms of each program."""
    rows = []
    for program in programs:
        row = [program.name]
        for check in (jn.audit, jn.check_vjp):
            for faulty in (False, True):
                (f, args), began = program.build(faulty), time.perf_counter()
                report = check(f, *args, raises=False)
                culprits = ", ".join(sorted(blamed(report))) if check is jn.audit else ""
                verdict = f"{report.verdict}: {culprits}" if culprits else report.verdict
                row.append(f"{verdict} ({time.perf_counter() - began:.0f} s)")
        rows.append(row)
    style.table(
        ["", "audit, sound", "audit, faulty", "check_vjp, sound", "check_vjp, faulty"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="of the programs to run; default: all")
    chosen = parser.parse_args().names
    score([program for program in PROGRAMS if not chosen or program.name in chosen])
