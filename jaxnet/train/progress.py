"""A progress bar for terminals and notebooks, which stays out of logs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress_bar(epochs: int, shown: bool) -> Iterator[Callable[[int, Iterable[float]], None]]:
    """Yields a function to call with the number of finished epochs and the latest losses."""
    console = Console(stderr=True)
    if not (shown and (console.is_jupyter or console.file.isatty())):
        yield lambda finished, losses: None
        return
    bar = Progress(
        "epoch",
        MofNCompleteColumn(),
        BarColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        "{task.description}",
        console=console,
        redirect_stdout=False,  # it may be going to a file
    )
    task = bar.add_task("", total=epochs)
    cell = None
    if console.is_jupyter:  # rich's own live display would need ipywidgets
        from IPython.display import display

        cell = display(bar.make_tasks_table(bar.tasks), display_id=True)

    def report(finished: int, losses: Iterable[float]) -> None:
        remark = ", validation ".join(f"loss {loss:.4g}" for loss in losses)
        bar.update(task, completed=finished, description=remark)
        if cell:
            cell.update(bar.make_tasks_table(bar.tasks))

    with nullcontext() if cell else bar:
        yield report
