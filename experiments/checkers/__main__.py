"""Score the checker: on pairs of rules beside its peers, and on code that others wrote."""

import argparse
import time
import warnings
from collections.abc import Callable

import jax

from experiments import style
from experiments.checkers import hunt, large, operators, programs
from experiments.checkers.kernels import KERNELS
from experiments.checkers.peers import CHECKERS
from experiments.checkers.rules import PAIRS, Pair

PAIRS_IN = {"float32": PAIRS, "float64": PAIRS, "bfloat16": KERNELS, "float16": KERNELS}


def score_pairs(pairs: list[Pair], dtype: str, seed: int) -> None:
    """Print how many wrong rules each checker catches, and how many right ones it rejects."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    rows = []
    for name, checker in CHECKERS.items():
        began = time.perf_counter()
        wrong, right = (
            [checker(*pair.build(bug, dtype, seed)) for pair in pairs] for bug in (True, False)
        )
        both = sum(pair == ("wrong", "ok") for pair in zip(wrong, right, strict=True))
        undecided = len(pairs) - right.count("ok") - right.count("wrong")
        counts = wrong.count("wrong"), right.count("wrong"), undecided, both
        rows.append([name, *counts, round(time.perf_counter() - began)])
    jax.config.update("jax_enable_x64", False)
    print(f"{len(pairs)} wrong and {len(pairs)} right rules in {dtype}:")
    style.table(["", "caught", "false alarms", "undecided", "told apart", "seconds"], rows)


def main() -> None:
    """Run the parts that are asked for."""
    others: dict[str, Callable[[], None]] = {
        "programs": lambda: programs.score(programs.PROGRAMS),
        "search": hunt.score,
        "operators": lambda: operators.score([]),
        "large": lambda: large.score(large.LARGE),
        "triton": lambda: large.score(large.TRITON),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PAIRS_IN, *others], help="default: all")
    parser.add_argument("--seed", type=int, default=0, help="of the pairs; default: %(default)s")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Input #.* is not a double precision")  # gradcheck's
    for part in options.parts or [*PAIRS_IN, *others]:
        if part in PAIRS_IN:
            score_pairs(PAIRS_IN[part], part, options.seed)
        else:
            others[part]()


if __name__ == "__main__":
    main()
