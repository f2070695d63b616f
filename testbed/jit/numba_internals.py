"""Every use of llvmlite and of Numba's private names: what a new Numba may break is here.

It teaches Numba our bundles, adds a few instructions, and lets us inspect typed code.
"""

import operator
import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core import ir as statements
from numba.core.ccallback import CFunc
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import AnalysisPass, register_pass
from numba.core.errors import NumbaWarning, TypingError
from numba.core.typed_passes import NopythonTypeInference
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.core.typing.templates import infer_global as typed_operator
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, models, register_model

from ccalgos.records import CACHE_LINE_BYTES
from testbed.jit.bundles import fields_of

__all__ = ["CFunc", "NumbaWarning", "trailing_zeros"]  # passed on as they are

CHECK_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"
NO_ALLOCATION = {"_nrt": False}
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

Assign, Return, SetAttr = statements.Assign, statements.Return, statements.SetAttr
Yield, SourceLocation = statements.Yield, statements.Loc


def compile_only(dispatcher: Any, signature: Any) -> None:
    """Compile this signature now, and convert every later call's arguments to it."""
    dispatcher.compile(signature)
    dispatcher.disable_compile()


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
    layout, is_table = fields_of(bundle.bundle_class)[name]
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
    entry = builder.gep(value, [_WORD(2 * list(fields_of(bundle.bundle_class)).index(name))])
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


def record_reader(record: types.Type) -> Any:
    """A function for compiled code that gives the record of this type at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(record))

    @intrinsic
    def record_at(_: Any, address: types.Type) -> Any:
        return record(types.int64), generate

    return record_at


@intrinsic
def array_at(_: Any, address: types.Type, count: types.Type, layout: Any) -> Any:
    """The rows of a dtype that lie at an address. `numba.carray` needs the runtime to allocate."""
    array_type = types.Array(layout.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, size = context.make_array(array_type)(context, builder), _WORD(layout.dtype.size)
        rows = builder.inttoptr(args[0], array.data.type)
        context.populate_array(
            array, data=rows, shape=[args[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return array_type(types.int64, types.int64, layout), generate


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


def _copy(builder: Any, target: Any, source: Any, record: Any) -> Any:
    cgutils.raw_memcpy(builder, target, source, cgutils.intp_t(record.size), 1)
    return target


@intrinsic
def saved_copy(_: Any, record: Any) -> Any:
    """A copy on the stack."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        space = cgutils.alloca_once(builder, context.get_data_type(record))
        return _copy(builder, space, args[0], record)

    return record(record), generate


@intrinsic
def restore(_: Any, record: Any, saved: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _copy(builder, args[0], args[1], record)

    return record(record, saved), generate


def checking_compiler(refusal: Callable[[Any, Any, str], str | None]) -> type:
    """A pipeline that stops where `refusal(statement, type_of, function_name)` gives a reason."""

    @register_pass(mutates_CFG=False, analysis_only=True)
    class Check(AnalysisPass):
        _name = refusal.__qualname__

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            for block in state.func_ir.blocks.values():
                for statement in block.body:
                    if reason := refusal(statement, state.typemap, state.func_id.func_name):
                        raise TypingError(f"Refused: {reason}", statement.loc)
            return False

    class Compiler(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
            passes.add_pass_after(Check, NopythonTypeInference)
            passes.finalize()
            return [passes]

    return Compiler
