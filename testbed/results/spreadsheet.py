"""CSV files in which text stays text."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from testbed.results.writing import write_whole

# A spreadsheet would run a cell that starts with one of these; the quote is our own escape.
_FORMULA = re.compile(r"^(\s*[=+\-@]|[\t\r'])")
# pandas 3.1 reads floats exactly, and deprecates the option that earlier versions need.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
_EXACT_FLOATS = {} if _IS_EXACT else {"float_precision": "round_trip"}


def text_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table if not is_numeric_dtype(table[name])]


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_whole(path, csv_bytes(table))


def csv_bytes(table: pd.DataFrame) -> bytes:
    escaped, has_return = {}, False
    for name in text_columns(table):
        codes, texts = pd.factorize(table[name])  # a few names fill many rows
        safe = [_FORMULA.sub(r"'\1", str(text)) for text in texts.tolist()]
        escaped[name] = np.array([*safe, ""], object)[codes]  # a gap has the code -1
        # The writer quotes a carriage return only if its own lines end in one.
        has_return |= any("\r" in text for text in safe)
    line_end = "\r" * has_return + "\n"
    return table.assign(**escaped).to_csv(index=False, lineterminator=line_end).encode()


def read_csv(path: Path, texts: Iterable[str]) -> pd.DataFrame:
    """`texts` names the columns in which `NA` and `001` are names, not a gap and a number."""
    kinds = dict.fromkeys(texts, "str")
    gaps = {name: [""] for name in pd.read_csv(path, nrows=0) if name not in kinds}
    table = pd.read_csv(path, dtype=kinds, keep_default_na=False, na_values=gaps, **_EXACT_FLOATS)
    # A row that was cleared in a spreadsheet is saved as a line of commas.
    table = table[(table.notna() & table.ne("")).any(axis=1)].reset_index(drop=True)
    return table.assign(**{name: table[name].str.removeprefix("'") for name in kinds})
