"""Many NumPy tables behind one pointer.

Numba passes a tuple of arrays by value, seven words an array. A bundle is a list of addresses
instead, so a call costs one register and C++ can hold it. Its class only declares the tables.
"""

from functools import cache
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from ccalgos.records import CACHE_LINE_BYTES, dtype_of

Row = TypeVar("Row")


class Table(Generic[Row]):
    """Rows of a record class, passed by reference, or of plain numbers."""

    def __getitem__(self, index: int) -> Row:
        raise NotImplementedError

    def __setitem__(self, index: int, value: Row) -> None:
        raise NotImplementedError


class Bundle:
    """Base of classes whose annotations are tables, or record classes for single rows."""


@cache
def fields_of(bundle_class: type) -> dict[str, tuple[np.dtype[Any], bool]]:
    """Per field, its row layout and whether it is a table."""
    fields = {}
    for name, hint in get_type_hints(bundle_class).items():
        is_table = get_origin(hint) is Table
        row = get_args(hint)[0] if is_table else hint
        fields[name] = (np.dtype(row) if row in (int, float) else dtype_of(row), is_table)
    return fields


def row_addresses(array: NDArray[Any]) -> NDArray[np.int64]:
    """For compiled code, which can use them for as long as the array is kept alive."""
    return array.ctypes.data + array.itemsize * np.arange(len(array))


class Storage:
    """The Python side of a bundle: owns its arrays and keeps its addresses current."""

    def __init__(self, bundle_class: type) -> None:
        self._fields = fields_of(bundle_class)
        self._arrays: dict[str, NDArray[Any]] = {}
        self._directory = np.zeros((len(self._fields), 2), np.int64)  # address, rows
        self.address: int = self._directory.ctypes.data
        for name, (_, is_table) in self._fields.items():
            self.allocate(name, 0 if is_table else 1)

    def __getitem__(self, name: str) -> Any:
        """A table's array, or a single row."""
        return self._arrays[name] if self._fields[name][1] else self._arrays[name][0]

    def __setitem__(self, name: str, array: NDArray[Any]) -> None:
        kept = self._arrays[name] = np.ascontiguousarray(array, self._fields[name][0])
        self._directory[list(self._fields).index(name)] = kept.ctypes.data, len(kept)

    def array(self, name: str) -> NDArray[Any]:
        """Of a table, or of one row."""
        return self._arrays[name]

    def address_of(self, name: str) -> int:
        return self._arrays[name].ctypes.data

    def allocate(self, name: str, rows: int) -> NDArray[Any]:
        """Replace a table by zeroed rows, which take no memory until they are written."""
        layout = self._fields[name][0]
        memory = np.zeros(rows * layout.itemsize + CACHE_LINE_BYTES, np.uint8)
        self[name] = np.ndarray(rows, layout, memory, -memory.ctypes.data % CACHE_LINE_BYTES)
        return self._arrays[name]

    def reserve(self, name: str, rows: int, used: int) -> None:
        """Make room for `rows`, keeping the first `used`."""
        old = self._arrays[name]
        if len(old) < rows:
            self.allocate(name, 2 * rows)[:used] = old[:used]
