"""`check_vjp` on code that this project did not write: PyTorch's own operator samples."""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax
import torch

import jaxnet as jn
from experiments import style

LARGEST = 2_000
"""Samples with more entries than this are passed over, for the sake of time."""


def samples(operator: Any, count: int) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """An operator's first float32 samples that have a finite gradient to check, as `(f, args)`."""
    torch.manual_seed(0)
    found = (_as_function(operator, s) for s in operator.sample_inputs("cpu", torch.float32, True))
    return islice((pair for pair in found if _has_a_gradient(*pair)), count)


def score(names: list[str], count: int = 1) -> None:
    """Print every operator that is not ok, and how many are."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    began, tally, rows = time.perf_counter(), Counter[str](), []
    for operator in op_db:
        differentiable = torch.float32 in operator.supported_backward_dtypes("cpu")
        if not (operator.supports_autograd and differentiable) or (
            names and operator.full_name not in names
        ):
            continue
        reports = [_report(f, args) for f, args in samples(operator, count)]
        if reports:
            report = jn.Report(tuple(row for report in reports for row in report.rows))
            tally[report.verdict] += 1
            hints = (row.hint for row in report.rows if row.verdict == report.verdict)
            rows += [[operator.full_name, report.verdict, next(hints)[:70]]] * (not report)
            print(report if names else "", end="\n" if names else "")
    style.table(["operator", "verdict", "hint"], rows)
    share, seconds = tally["ok"] / tally.total(), time.perf_counter() - began
    print(f"{tally['ok']} of {tally.total()} operators are ok ({share:.1%}), in {seconds:.0f} s")


def _report(f: Any, args: tuple[Any, ...]) -> jn.Report:
    try:
        return jn.check_vjp(f, *args, raises=False)
    except TypeError as error:  # a dtype that the checker refuses counts against it
        return jn.Report((jn.Row("inconclusive", "", hint=str(error)),))


def _as_function(operator: Any, sample: Any) -> tuple[Any, tuple[Any, ...]]:
    def f(first: Any, rest: Any, options: Any) -> Any:
        return operator.gradcheck_wrapper(operator.op, first, *rest, **options)

    return f, (sample.input, sample.args, sample.kwargs)


def _has_a_gradient(f: Any, args: tuple[Any, ...]) -> bool:
    def live(tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tuple(tree) if isinstance(tree, tuple) else tree)
        return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]

    inputs = live(args)
    if (
        any(x.layout != torch.strided for x in inputs)
        or not 1 < sum(x.numel() for x in inputs) <= LARGEST
    ):
        return False
    outputs = live(f(*jax.tree.map(lambda a: a.clone() if torch.is_tensor(a) else a, args)))
    return any(y.numel() for y in outputs) and all(
        t.to_dense().isfinite().all() for t in inputs + outputs
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators to show in full; default: all")
    parser.add_argument("--samples", type=int, default=1, help="for each; default: %(default)s")
    options = parser.parse_args()
    score(options.names, options.samples)
