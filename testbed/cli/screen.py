"""Results on one screen: the verdict, one table, and what the reader must know."""

from testbed.analysis.accuracy import Accuracy
from testbed.analysis.digest import digest_notes, digest_table, table_key
from testbed.analysis.listings import Listing
from testbed.analysis.queueing import has_scheduler, queueing_listing
from testbed.analysis.verdict import Verdict
from testbed.analysis.wording import counted, shortened
from testbed.cli.display import (
    COLUMN_GAP,
    LEAST_TEXT_COLUMN,
    page_width,
    print_lines,
    table_lines,
    wrapped,
)
from testbed.results.tables import Results

MOST_LINES = 34  # of 40, which leaves room for progress and for where the results are


def print_screen(results: Results, verdict: Verdict, accuracy: Accuracy) -> None:
    headline = [line for sentence in verdict.sentences for line in wrapped(sentence)]
    lines = [""]
    if len(verdict.ranking):
        table = digest_table(results, verdict)
        lines += [*wrapped(table.title), *_a_line_for_each_row(table)]
        lines += [*wrapped(table_key(results, verdict)), ""]
    if has_scheduler(results):
        table = queueing_listing(results)
        lines += [*wrapped(table.title), *_a_line_for_each_row(table), ""]
    notes = [wrapped(note, "- ") for note in digest_notes(results, verdict, accuracy)]
    while notes and len(headline) + len(lines) + len(notes[0]) < MOST_LINES:
        lines += notes.pop(0)
    rest = counted(len(notes), "more note") + " and all tables" if notes else "all tables"
    print_lines(headline, bold=True)
    print_lines([*lines, f"`testbed report FOLDER --verbose` prints {rest}."])


def _a_line_for_each_row(table: Listing) -> list[str]:
    """Names get the room that the numbers leave."""
    numbers = table_lines(table.headers[1:], [row[1:] for row in table.rows], text_columns=0)
    room = max(LEAST_TEXT_COLUMN, page_width() - COLUMN_GAP - max(map(len, numbers)))
    rows = [[shortened(name, room), *cells] for name, *cells in table.rows]
    return table_lines(table.headers, rows, table.text_columns)
