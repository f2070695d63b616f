"""The compile cache never stops a run, and never holds stale code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ccalgos

SCRIPT = """
from testbed.jit.compiler import cache_folder
(cache_folder() / "entry").touch()
print(cache_folder())
"""


def test_a_temporary_folder_stands_in_and_is_removed(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    settings = {"TESTBED_CACHE_DIR": str(tmp_path / "file" / "cache"), "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.stderr.count("cannot be written") == 1
    assert Path(done.stdout.strip()).is_relative_to(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_source_edited_after_import_shares_no_cache(tmp_path):
    shutil.copytree(Path(ccalgos.__file__).parent, tmp_path / "ccalgos")
    edit = "import time; time.sleep(0.05); open('ccalgos/none.py', 'a').write('# edited')"

    def source_hash(between):
        script = f"from testbed.jit.compiler import source_hash\n{between}\nprint(source_hash())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    holding_old_code, fresh, again = source_hash(edit), source_hash(""), source_hash("")
    assert holding_old_code != fresh == again
