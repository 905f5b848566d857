"""A progress bar for terminals and notebooks, which stays out of logs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from jaxnet.core.validate import printable


@contextmanager
def progress_bar(epochs: int, shown: bool) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Yields a function to call with the number of finished epochs and the latest values."""
    console = Console(stderr=True)
    if not (shown and (console.is_jupyter or console.file.isatty())):
        yield lambda finished, latest: None
        return
    bar = Progress(
        "epoch",
        MofNCompleteColumn(),
        BarColumn(bar_width=20),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False, table_column=Column()),
        console=console,
        redirect_stdout=False,  # it may be going to a file
    )
    task = bar.add_task("", total=epochs)
    cell = None
    if console.is_jupyter:  # rich's own live display would need ipywidgets
        from IPython.display import display

        cell = display(bar.make_tasks_table(bar.tasks), display_id=True)

    def report(finished: int, latest: Mapping[str, float]) -> None:
        words = {printable(n).replace("validation_", "validation "): a for n, a in latest.items()}
        remark = ", ".join(f"{name} {value:.4g}" for name, value in words.items())
        bar.update(task, completed=finished, description=remark)
        if cell:
            cell.update(bar.make_tasks_table(bar.tasks))

    with nullcontext() if cell else bar:
        yield report
