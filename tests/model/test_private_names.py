"""What a new release of Numba may break stands in one module."""

import re
from pathlib import Path

import testbed

PRIVATE = re.compile(
    r"\bllvmlite\b|\bnumba\.(?!extending\b|config\b)\w+(\.\w+| import)"
    r"|from numba import .*\b(core|cpython|np)\b"
    r"|\b(_nrt|no_c\w+_wrapper|disable_compile|intrinsic|lower_\w+\()"
)


def test_numbas_private_names_are_used_in_one_module():
    package = Path(testbed.__file__).parent
    users = [path for path in package.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert users == [package / "jit" / "numba_internals.py"]
