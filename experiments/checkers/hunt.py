"""Score `search` and `check_finite` beside their peers."""

import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify

import jaxnet as jn
from experiments import style
from experiments.checkers.programs import normal

Example = tuple[Callable[..., Any], tuple[Any, ...]]


def _with_rule(forward: Callable[..., Array], backward: Callable[..., Any]) -> Any:
    f = jax.custom_vjp(lambda *args: forward(*args))
    f.defvjp(lambda *args: (forward(*args), args), lambda args, g: backward(g, *args))
    return f


def tied_minimum(bug: bool) -> Example:
    """At a tie, both arguments are paid in full."""

    def backward(g: Array, a: Array, b: Array) -> Any:
        return g * (a <= b), g * (b <= a if bug else b < a)

    return _with_rule(lax.min, backward), (normal(0, 6), normal(1, 6))


def repeated_index(bug: bool) -> Example:
    """A row that is looked up twice keeps only one of its gradients."""

    def backward(g: Array, table: Array, ids: Array) -> Any:
        rows = jnp.zeros_like(table).at[ids]
        return rows.set(g) if bug else rows.add(g), None

    return _with_rule(lambda table, ids: table[ids], backward), (normal(2, 6, 3), jnp.arange(4))


def last_tile(bug: bool) -> Example:
    """Beyond 32 entries, the scale's gradient is summed over whole tiles only."""

    def backward(g: Array, x: Array, scale: Array) -> Any:
        count = len(x) // 32 * 32 if bug and len(x) > 32 else len(x)
        return g * scale, (g * x)[:count].sum()

    return _with_rule(lambda x, scale: x * scale, backward), (normal(3, 12), normal(4))


def wrong_threshold(bug: bool) -> Example:
    """The function turns linear at 4, and the rule at 4.25."""

    def backward(g: Array, x: Array) -> Any:
        return (g * jnp.where(abs(x) < (4.25 if bug else 4), x, 4 * jnp.sign(x)),)

    def huber(x: Array) -> Array:
        return jnp.where(abs(x) < 4, x * x / 2, 4 * abs(x) - 8)

    return _with_rule(huber, backward), (normal(5, 8),)


def slope_from_a_quotient(bug: bool) -> Example:
    """The slope of x³ is taken as 3y / x, which is NaN at 0."""

    def backward(g: Array, x: Array) -> Any:
        return (3 * g * (x**3 / x if bug else x * x),)

    return _with_rule(lambda x: x**3, backward), (normal(6, 5),)


FAULTS = (tied_minimum, repeated_index, last_tile, wrong_threshold, slope_from_a_quotient)
"""Each gives a function and an ordinary input, at which its mistake does not show."""


def chain_of_springs(x: Array) -> Any:
    def pull(last: Array, place: Array) -> Any:
        return place, jnp.linalg.norm(place - last)  # to blame

    return lax.scan(pull, x[0], x[jnp.array([1, 1, 2])])[1].sum()


def beside_a_harmless_log(x: Array) -> Array:
    harmless = jnp.where(x > 0, jnp.log(x), 0)
    spread = jnp.sqrt(jnp.var(x[:, :1], axis=1))  # to blame
    return harmless.sum() + spread.sum()


def masked_growth(x: Array) -> Array:
    growth = jnp.exp(200 * x)  # to blame
    return jnp.where(x < 0, growth, 0).sum()


def padded_query(x: Array) -> Array:
    seen = jnp.array([[True], [True], [False]])
    weights = jax.nn.softmax(x + jnp.where(seen, 0, -jnp.inf))  # to blame
    return jnp.where(seen, weights * x, 0).sum()


NANS = (chain_of_springs, beside_a_harmless_log, masked_growth, padded_query)
"""Each has a finite value and a NaN gradient at `NAN_POINT`, born on its marked line."""

NAN_POINT = np.array([[0.5, -1], [2, 0.25], [-0.75, 1]], np.float32)


def line_to_blame(f: Callable[..., Any]) -> str:
    """`file:line` of the marked line."""
    lines, first = inspect.getsourcelines(f)
    return f"hunt.py:{first + next(i for i, line in enumerate(lines) if '# to blame' in line)}"


def by_check_finite(f: Callable[..., Any]) -> str:
    return jn.check_finite(f, NAN_POINT, raises=False).rows[0].rule


def by_debug_nans(f: Callable[..., Any]) -> str:
    """The message, and the innermost line of this file in any of the chained tracebacks."""
    try:
        with jax.debug_nans(True):
            jax.grad(f)(NAN_POINT)
    except FloatingPointError as error:
        for link in (error.__cause__, error):
            frames = (
                inspect.getinnerframes(link.__traceback__) if link and link.__traceback__ else []
            )
            if ours := [
                x for x in frames if x.filename == __file__ and x.function != "by_debug_nans"
            ]:
                return f"{error} at hunt.py:{ours[-1].lineno}"
        return str(error)
    return ""


def by_checkify(f: Callable[..., Any]) -> str:
    """The message, and the innermost line of this file in the traceback that it keeps."""
    error: Any = checkify.checkify(jax.grad(f), checkify.nan_checks)(NAN_POINT)[0].get_exception()
    ours = [x for x in error.traceback_info.frames if x.file_name == __file__] if error else []
    return f"{error} at hunt.py:{ours[0].line_num}" if ours else str(error)


def score() -> None:
    """Print who finds a hidden fault from an ordinary input, and who names a NaN's line."""
    from experiments.checkers.peers import by_jax, by_jaxnet, by_torch  # It imports PyTorch.

    def by_search(f: Any, args: tuple[Any, ...]) -> str:
        return jn.search(f, *args, raises=False).verdict

    def on_floats(checker: Any, f: Any, args: tuple[Any, ...]) -> str:
        """A peer in float64, for which its tolerances are made. Integers come last, and stay."""
        with jax.enable_x64(True):
            floats = tuple(a.astype(float) for a in args if a.dtype.kind == "f")
            return str(checker(lambda *floats: f(*floats, *args[len(floats) :]), floats))

    checkers: dict[str, Callable[..., str]] = {
        "jaxnet.search": by_search,
        "jaxnet.check_vjp": by_jaxnet,
        "jax.test_util.check_grads": partial(on_floats, by_jax),
        "torch.autograd.gradcheck": partial(on_floats, by_torch),
    }
    rows = []
    for name, checker in checkers.items():
        began = time.perf_counter()
        wrong, right = ([checker(*fault(bug)) for fault in FAULTS] for bug in (True, False))
        apart = sum(pair == ("wrong", "ok") for pair in zip(wrong, right, strict=True))
        seconds = round(time.perf_counter() - began)
        rows.append([name, wrong.count("wrong"), right.count("wrong"), apart, seconds])
    print(f"{len(FAULTS)} hidden faults and their twins, from an ordinary input:")
    style.table(["", "caught", "false alarms", "told apart", "seconds"], rows)

    finders = {
        "jaxnet.check_finite": by_check_finite,
        "jax_debug_nans": by_debug_nans,
        "checkify": by_checkify,
    }
    print(f"{len(NANS)} NaN gradients of finite values:")
    style.table(
        ["", "names the line to blame"],
        [
            [name, sum(find(f).endswith(line_to_blame(f)) for f in NANS)]
            for name, find in finders.items()
        ],
    )


if __name__ == "__main__":
    score()
