"""Tables and progress on the terminal."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

REFRESH_S = 0.2
LOG_EVERY_S = 15  # when the output is a file
UNLIMITED_WIDTH = 10_000
_STAGES = {"alone": "Each job alone", "together": "All jobs together", "flows": "Flows"}


def console(stderr: bool = False) -> Console:
    """Names are users' text, so nothing is read as markup."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = UNLIMITED_WIDTH
    return made


def print_table(
    title: str,
    headers: Sequence[str],
    rows: Iterable[Sequence[Any]],
    text_columns: int,
    file_width: int = UNLIMITED_WIDTH,
) -> None:
    """Columns after the first `text_columns` are numbers, and are never cut short."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(headers):
        is_text = index < text_columns
        justify: JustifyMethod = "left" if is_text else "right"
        table.add_column(header, justify=justify, overflow="fold", no_wrap=index == 0)
    for row in rows:
        table.add_row(*map(str, row))
    out = console()
    if not out.is_terminal:
        out.width = file_width
    if text_columns < len(headers):
        out.width = UNLIMITED_WIDTH
    out.print(f"\n{title}", style="bold")
    out.print(table)


def _time_left(began_s: float, share: float) -> str:
    elapsed_s = time.monotonic() - began_s
    if share < 0.002 or elapsed_s < 1:
        return "estimating time left"
    minutes, seconds = divmod(round(elapsed_s * (1 - share) / share), 60)
    return f"about {minutes // 60}:{minutes % 60:02}:{seconds:02} left"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Takes the current stage and the share of the whole command that is done.

    It draws from the caller's thread, since threads and fork do not mix.
    """
    out = console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    bars = Progress(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=out,
        auto_refresh=False,
        transient=True,
        disable=not out.is_terminal,
    )
    task = bars.add_task("", total=1, left="", visible=False)
    began_s, shown_s = None, time.monotonic()

    def show(stage: str, share: float) -> None:
        nonlocal began_s, shown_s
        now_s, label = time.monotonic(), _STAGES.get(stage, stage)
        began_s = began_s or now_s  # reading and compiling say nothing of the pace
        if now_s - shown_s < (REFRESH_S if out.is_terminal else LOG_EVERY_S):
            return
        shown_s, left = now_s, _time_left(began_s, share)
        bars.update(task, description=label, completed=share, left=left, visible=True, refresh=True)
        if not out.is_terminal:
            out.print(f"{label}: {share:.0%} of the command, {left}")

    with bars:
        yield show
