"""Run by each Python process that a test starts.

Searching for cycles takes two fifths of the time in which torch is imported and torn down.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
