"""Congestion controllers as pure state machines, and MLCC."""

import time

IMPORTED_AT_S = time.time()  # a source file that is newer may differ from the code in memory
