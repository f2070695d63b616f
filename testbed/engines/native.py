"""The native loop: the model driven from Numba alone."""

import ctypes

from testbed.engines.calendar import Calendar, make_room, new_calendar, pop, push
from testbed.engines.lookahead import look_ahead
from testbed.jit.bundles import Storage
from testbed.jit.compiler import entry_point
from testbed.jit.numba_internals import address_of, call_address
from testbed.model.events import ARRIVAL, KIND_SHIFT, subject_of
from testbed.model.step import step
from testbed.model.tables import World


def _loop(w: World, c: Calendar, step_address: int) -> int:
    result = w.run.outbox_count + 1
    while True:
        for index in range(abs(result) - 1):
            event = w.outbox[index]
            time_ps = event.time_ps
            if event.code >> KIND_SHIFT == ARRIVAL:
                time_ps += w.ports[subject_of(event.code)].delay_ps
            push(c, time_ps, event.code)
        if result <= 0 or not pop(c):
            return result
        look_ahead(c, w)
        result = call_address(step_address, (address_of(w), c.cursor.time_ps, c.cursor.code))


class NativeLoop:
    name = "native"

    def __init__(self) -> None:
        self.calendar = new_calendar(1)
        self._step = entry_point(step)
        word = ctypes.c_int64
        self._loop = ctypes.CFUNCTYPE(word, word, word, word)(entry_point(_loop).address)

    def advance(self, world: Storage, room: int) -> bool:
        """Post the outbox and run until the model asks to stop. False if the model raised."""
        make_room(self.calendar, room)
        return bool(self._loop(world.address, self.calendar.address, self._step.address))
