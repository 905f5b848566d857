"""The command line and the data that the two Fashion-MNIST scripts share."""

import argparse

from experiments.data import DataError, Examples, fashion_mnist

HELD_OUT = 5000


def options_and_data(
    description: str | None, epochs: int, argv: list[str] | None
) -> tuple[argparse.Namespace, dict[str, Examples]]:
    """The options, and the `train`, `validation` and, unless it is to stay unseen, `test` sets."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", help="where the four files are, gzipped or unpacked")
    parser.add_argument("--epochs", type=int, default=epochs, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--no-test", action="store_true", help="leave the test images unseen")
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error(f"--epochs is {options.epochs}, expected at least 1")
    try:
        (x, y), test = fashion_mnist(options.folder)
    except DataError as error:
        parser.exit(1, f"error: {error}\n")
    cut = len(x) - min(HELD_OUT, len(x) // 2)
    sets = {"train": (x[:cut], y[:cut]), "validation": (x[cut:], y[cut:])}
    return options, sets if options.no_test else sets | {"test": test}
