"""Score four checkers on pairs of right and wrong rules, in float32 and float64."""

import argparse
import time
import warnings

import jax

from experiments import style
from experiments.checkers.peers import CHECKERS
from experiments.checkers.rules import PAIRS


def main() -> None:
    """Print how many wrong rules each checker catches, and how many right ones it rejects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the points; default: %(default)s")
    seed = parser.parse_args().seed
    warnings.filterwarnings("ignore", "Input #.* is not a double precision")  # gradcheck's
    for dtype in ("float32", "float64"):
        jax.config.update("jax_enable_x64", dtype == "float64")
        rows = []
        for name, checker in CHECKERS.items():
            began = time.perf_counter()
            wrong, right = (
                [checker(*pair.build(bug, dtype, seed)) for pair in PAIRS] for bug in (True, False)
            )
            both = sum(pair == ("wrong", "ok") for pair in zip(wrong, right, strict=True))
            undecided = len(PAIRS) - right.count("ok") - right.count("wrong")
            counts = wrong.count("wrong"), right.count("wrong"), undecided, both
            rows.append([name, *counts, round(time.perf_counter() - began)])
        print(f"{len(PAIRS)} wrong and {len(PAIRS)} right rules in {dtype}:")
        style.table(["", "caught", "false alarms", "undecided", "told apart", "seconds"], rows)


if __name__ == "__main__":
    main()
