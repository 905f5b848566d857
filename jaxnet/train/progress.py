"""A progress bar for terminals and notebooks, which stays out of logs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress_bar(epochs: int, shown: bool) -> Iterator[Callable[[int, str], None]]:
    """Yields a function to call with the number of finished epochs and a remark."""
    console = Console(stderr=True)
    bar = Progress(
        "epoch",
        MofNCompleteColumn(),
        BarColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        "{task.description}",
        console=console,
        disable=not (shown and console.file.isatty()),
    )
    task = bar.add_task("", total=epochs)
    cell = None
    if shown and console.is_jupyter:  # rich's own live display would need ipywidgets
        from IPython.display import display

        cell = display(bar.make_tasks_table(bar.tasks), display_id=True)

    def report(finished: int, remark: str) -> None:
        bar.update(task, completed=finished, description=remark)
        if cell:
            cell.update(bar.make_tasks_table(bar.tasks))

    with bar:
        yield report
