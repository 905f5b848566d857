"""Score `search` and `check_finite` beside their peers, and search published rules."""

import argparse
import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.experimental import checkify
from jax.scipy import special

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


class Target(NamedTuple):
    """A call of `search` on code that is believed to be right."""

    name: str
    f: Any
    args: tuple[Any, ...]
    where: Callable[..., Any] | None = None


def _ours() -> Iterator[Target]:
    rows, images, sequences = normal(0, 4, 3), normal(1, 2, 5, 4, 2), normal(2, 2, 3, 4)
    branch = jn.chain(jn.Dense(3), jn.Tanh())
    for x, layers in (
        (rows, [jn.Dense(2), jn.Relu(), jn.LeakyRelu(0.1), jn.Gelu(), jn.Sigmoid(), jn.Tanh()]),
        (rows, [jn.Softmax(), jn.LayerNorm(), jn.RmsNorm(), jn.BatchNorm(), jn.Dropout(0.4)]),
        (
            rows,
            [jn.Residual(branch), jn.Sum(branch, jn.Dense(3)), jn.Concatenate(branch, jn.Tanh())],
        ),
        (
            rows,
            [
                jn.tie(
                    jn.chain(jn.Dense(2), jn.Dense(3)), "dense_1/w", to="dense_0/w", transpose=True
                )
            ],
        ),
        (
            images,
            [jn.Conv(2, 3), jn.MaxPool(2), jn.MeanPool(2), jn.PyramidPool((1, 2)), jn.Flatten()],
        ),
        (sequences, [jn.Attention(2, causal=True), jn.Positions(5), jn.LastPosition()]),
        (sequences, [jn.Lstm(2), jn.Gru(2)]),
        (jnp.array([[0, 3, 1], [4, 2, 5]]), [jn.Embedding(6, 2)]),
    ):
        for layer in layers:
            yield Target(
                f"jaxnet.{type(layer).__name__}", layer, (layer.init(jax.random.key(0), x), x)
            )
    labels, bits = jnp.array([0, 2, 1, 2]), jnp.float32(normal(3, 4, 3) > 0)
    for loss, last, target in (
        (jn.MeanSquaredError(), [], normal(4, 4, 3)),
        (jn.SoftmaxCrossEntropy(), [], labels),
        (jn.SigmoidCrossEntropy(), [], bits),
        (jn.CrossEntropy(), [jn.Softmax()], labels),
        (jn.BinaryCrossEntropy(), [jn.Sigmoid()], bits),
    ):
        net = jn.chain(jn.Dense(3), *last)
        args = net.init(jax.random.key(0), rows), (rows, target)
        yield Target(f"jaxnet.{type(loss).__name__}", jn.Objective(net, loss), args)


def _published() -> Iterator[Target]:
    """The functions of jax.nn, jax.scipy.special and optax that have, or call, a custom rule."""
    x, y, share = normal(0, 5), normal(1, 5), jax.nn.sigmoid(normal(2, 5))
    for name in ("relu", "relu6", "softplus", "log_sigmoid", "mish", "softmax"):
        yield Target(f"jax.nn.{name}", getattr(jax.nn, name), (x,))
    yield Target("jax.nn.log1mexp", jax.nn.log1mexp, (share,))

    def moderate(*args: Array) -> bool:  # Their series take very long far from 1.
        return all(((a > 1e-3) & (a < 50)).all() for a in args)

    for name, args, where in (
        ("log_ndtr", (x,), None),
        ("logit", (share,), None),
        ("entr", (share,), None),
        ("xlogy", (x, share), None),
        ("xlog1py", (x, share), None),
        ("poch", (1 + share, share), moderate),
        ("zeta", (2 + share, 1 + share), moderate),
        ("sici", (x,), None),
        ("exp1", (1 + share,), moderate),
        ("expi", (share,), moderate),
        ("hyp1f1", (share, 1 + share, abs(x)), moderate),
    ):
        yield Target(f"jax.scipy.special.{name}", getattr(special, name), args, where)
    scores, labels = normal(3, 4, 3), jnp.array([0, 2, 1, 2])
    for name, f, args in (
        ("sigmoid_binary_cross_entropy", optax.sigmoid_binary_cross_entropy, (x, share)),
        ("sigmoid_focal_loss", optax.sigmoid_focal_loss, (x, share)),
        ("safe_softmax_cross_entropy", optax.safe_softmax_cross_entropy, (y, share / share.sum())),
        ("log_cosh", optax.log_cosh, (x, y)),
        ("projection_simplex", optax.projections.projection_simplex, (x,)),
        ("multiclass_sparsemax_loss", optax.losses.multiclass_sparsemax_loss, (scores, labels)),
    ):
        yield Target(f"optax.{name}", f, args)


def _kernels() -> Iterator[Target]:
    try:
        from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm
    except ImportError:
        print("This JAX no longer ships the Pallas kernels.")
        return
    args = normal(0, 1, 2, 16), normal(1, 16), normal(2, 16)

    # The kernels check no shapes, and read past the end of an argument that is too short.
    def one_width(x: Array, weight: Array, bias: Array) -> bool:
        return x.ndim == 3 and weight.shape == bias.shape == x.shape[-1:]

    def one_shape(q: Array, k: Array, v: Array) -> bool:
        return q.shape == k.shape == v.shape

    for name, norm in (("layer_norm", layer_norm.layer_norm), ("rms_norm", rms_norm.rms_norm)):
        yield Target(f"pallas.{name}", partial(norm, interpret=True), args, one_width)
    blocks = attention.BlockSizes(16, 16, 16, 16, 16, 16)
    mha = partial(attention.mha, segment_ids=None, causal=True, block_sizes=blocks, interpret=True)
    yield Target(
        "pallas.mha", mha, tuple(normal(seed, 1, 16, 1, 16) for seed in range(3)), one_shape
    )


def search_libraries(prefixes: list[str], budget: int) -> None:
    """Print what `search` says of each of our layers and losses, and of each published rule."""
    for name, f, args, where in (*_ours(), *_published(), *_kernels()):
        if name.startswith(tuple(prefixes or [""])):
            began = time.perf_counter()
            report = jn.search(f, *args, where=where, budget=budget, raises=False)
            print(f"{name}: {report.verdict} ({time.perf_counter() - began:.0f} s)", flush=True)
            if not report:
                print(report, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--libraries", nargs="*", metavar="PREFIX", help="search these rules instead"
    )
    parser.add_argument(
        "--budget", type=int, default=96, help="points a rule; default: %(default)s"
    )
    options = parser.parse_args()
    if options.libraries is None:
        score()
    else:
        search_libraries(options.libraries, options.budget)
