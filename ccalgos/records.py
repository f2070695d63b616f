"""Plain annotated classes that compiled code sees as NumPy records."""

from typing import Annotated, Any, get_type_hints

import numpy as np

Int32 = Annotated[int, np.int32]
Int16 = Annotated[int, np.int16]
Int8 = Annotated[int, np.int8]

CACHE_LINE_BYTES = 64
_PLAIN = {int: np.int64, float: np.float64, bool: np.bool_}


class WholeLines:
    """Base of busy records, which are padded so that each row of a table starts on a cache line."""


def dtype_of(record_class: type) -> np.dtype[np.void]:
    """The layout of a class whose fields are int, float, bool, annotated, or such classes."""
    hints = get_type_hints(record_class, include_extras=True)
    fields = [(name, _layout(hint)) for name, hint in hints.items()]
    if issubclass(record_class, WholeLines):
        spare_words = -np.dtype(fields, align=True).itemsize % CACHE_LINE_BYTES // 8
        fields += [("padding", (np.int64, (spare_words,)))] * bool(spare_words)
    return np.dtype(fields, align=True)


def _layout(hint: Any) -> Any:
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    return _PLAIN[hint] if hint in _PLAIN else dtype_of(hint)
