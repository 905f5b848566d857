"""A progress bar for terminals and notebooks, which stays out of logs."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from jaxnet.core.validate import printable


@contextmanager
def progress_bar(
    label: str, total: int, shown: bool = True, after: float = 0.0
) -> Iterator[Callable[..., None]]:
    """Yields a function `report(finished, remark="")`.

    With `after`, the bar appears at the first report after so many seconds, and goes at the end.
    """
    if not (shown and ((console := Console(stderr=True)).is_jupyter or console.file.isatty())):
        yield lambda finished, remark="": None
        return
    bar = Progress(
        TextColumn("{task.fields[label]}", markup=False),
        MofNCompleteColumn(),
        BarColumn(bar_width=20),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False, table_column=Column()),  # it may wrap
        console=console,
        transient=after > 0,
        redirect_stdout=False,  # it may be going to a file
    )
    task = bar.add_task("", total=total, label=printable(label))
    due, cell = time.monotonic() + after, list[Any]()

    def report(finished: int, remark: str = "") -> None:
        bar.update(task, completed=finished, description=printable(remark))
        if time.monotonic() < due:
            return
        if not console.is_jupyter:
            if not bar.live.is_started:
                stack.enter_context(bar)
        elif cell:
            cell[0].update(bar.make_tasks_table(bar.tasks))
        else:  # rich's own live display would need ipywidgets
            from IPython.display import display

            cell.append(display(bar.make_tasks_table(bar.tasks), display_id=True))
            if after:
                stack.callback(cell[0].update, {"text/plain": ""}, raw=True)

    with ExitStack() as stack:
        report(0)
        yield report
