"""Many NumPy tables behind one pointer.

Numba passes a tuple of arrays by value, seven words an array. A bundle is a list of addresses
instead, so a call costs one register and C++ can hold it. Its class only declares the tables.
"""

import operator
import os
from functools import cache
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.core.typing.templates import infer_global as typed_operator
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, models, register_model
from numpy.typing import NDArray

from ccalgos.records import dtype_of

Row = TypeVar("Row")
CACHE_LINE_BYTES = 64
CHECK_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"


class Table(Generic[Row]):
    """Rows of a record class, passed by reference, or of plain numbers."""

    def __getitem__(self, index: int) -> Row:
        raise NotImplementedError

    def __setitem__(self, index: int, value: Row) -> None:
        raise NotImplementedError


class Bundle:
    """Base of classes whose annotations are tables, or record classes for single rows."""


@cache
def _fields(bundle_class: type) -> dict[str, tuple[np.dtype[Any], bool]]:
    """Per field, its row layout and whether it is a table."""
    fields = {}
    for name, hint in get_type_hints(bundle_class).items():
        is_table = get_origin(hint) is Table
        row = get_args(hint)[0] if is_table else hint
        fields[name] = (np.dtype(row) if row in (int, float) else dtype_of(row), is_table)
    return fields


class Storage:
    """The Python side of a bundle: owns its arrays and keeps its addresses current."""

    def __init__(self, bundle_class: type) -> None:
        self._fields = _fields(bundle_class)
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


class BundleType(types.Type):
    def __init__(self, bundle_class: type) -> None:
        self.bundle_class = bundle_class
        super().__init__(f"Bundle({bundle_class.__name__})")


class TableType(types.Type):
    """Points at a table's entry in the directory."""

    def __init__(self, row: types.Type) -> None:
        self.row = row
        super().__init__(f"Table({row})")


_WORD = ir.IntType(64)


@register_model(BundleType)
@register_model(TableType)
class _DirectoryModel(models.PrimitiveModel):
    def __init__(self, manager: Any, fe_type: types.Type) -> None:
        super().__init__(manager, fe_type, _WORD.as_pointer())


def _field_type(bundle: BundleType, name: str) -> types.Type:
    layout, is_table = _fields(bundle.bundle_class)[name]
    return TableType(from_dtype(layout)) if is_table else from_dtype(layout)


@infer_getattr
class _BundleFields(AttributeTemplate):
    key = BundleType

    def generic_resolve(self, bundle: BundleType, name: str) -> types.Type:
        return _field_type(bundle, name)


def _row_pointer(context: Any, builder: Any, entry: Any, row: types.Type, index: Any) -> Any:
    if CHECK_BOUNDS:
        rows = builder.load(builder.gep(entry, [_WORD(1)]))
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, rows)):
            context.call_conv.return_user_exc(builder, IndexError, (f"outside a table of {row}",))
    address = builder.load(entry)
    # Tables move only between calls from Python, so stores cannot change this address.
    address.set_metadata("invariant.load", builder.module.add_metadata([]))
    return builder.gep(builder.inttoptr(address, context.get_data_type(row).as_pointer()), [index])


@lower_getattr_generic(BundleType)
def _load_field(context: Any, builder: Any, bundle: BundleType, value: Any, name: str) -> Any:
    entry = builder.gep(value, [_WORD(2 * list(_fields(bundle.bundle_class)).index(name))])
    field = _field_type(bundle, name)
    if isinstance(field, TableType):
        return entry
    return _row_pointer(context, builder, entry, field, _WORD(0))


@typed_operator(operator.getitem)
class _GetRow(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        return args[0].row(args[0], types.int64) if isinstance(args[0], TableType) else None


@typed_operator(operator.setitem)
class _SetRow(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        if isinstance(args[0], TableType):
            return types.none(args[0], types.int64, args[0].row)
        return None


@lower_builtin(operator.getitem, TableType, types.int64)
def _get_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    row = signature.return_type
    pointer = _row_pointer(context, builder, args[0], row, args[1])
    return pointer if isinstance(row, types.Record) else builder.load(pointer)


@lower_builtin(operator.setitem, TableType, types.int64, types.Number)
def _set_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    builder.store(args[2], _row_pointer(context, builder, args[0], signature.args[2], args[1]))
    return context.get_dummy_value()


@intrinsic
def address_of(_: Any, value: types.Type) -> Any:
    """The address of a record or bundle."""
    return types.int64(value), lambda context, builder, _, args: builder.ptrtoint(args[0], _WORD)


@intrinsic
def call_address(_: Any, function: types.Type, arguments: types.Type) -> Any:
    """Call a C function of a tuple of int64 that returns an int64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        pointer = ir.FunctionType(_WORD, [_WORD] * len(values)).as_pointer()
        return builder.call(builder.inttoptr(args[0], pointer), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic(prefer_literal=True)
def prefetch(_: Any, record: types.Type, lines: Any) -> Any:
    """Start loading a record's first cache lines, which will be needed soon."""
    last_byte = record.size - 1

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        start = builder.bitcast(args[0], cgutils.voidptr_t)
        for line in range(lines.literal_value):
            byte = builder.gep(start, [_WORD(min(last_byte, line * CACHE_LINE_BYTES))])
            builder.call(function, [byte, *map(flag, (1, 3, 1))])
        return context.get_dummy_value()

    return types.none(record, lines), generate
