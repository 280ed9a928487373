"""Holds the cycle collector back while a large message is decoded or encoded.

Neither makes cycles, and the collector would spend a third of the time looking for them. Its
on/off switch belongs to the application, in any thread, so this raises its threshold instead, and
puts that back only if nobody has set another meanwhile.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any, Final

from zlink_trio.codecs.base import T

LARGE: Final = 32 * 1024
_NEVER: Final = 2**31 - 7  # A threshold that no application would pick.

_holding = threading.Lock()
_usual = gc.get_threshold()[0]

is_held: Final = _holding.locked


def held_back(convert: Callable[[Any], T], message: Any) -> T:
    """``convert(message)``, during which ``is_held()``."""
    global _usual
    if not _holding.acquire(blocking=False):
        return convert(message)
    try:
        # It is ours already if the application saved it during an earlier call and put it back.
        if (found := gc.get_threshold()[0]) != _NEVER:
            _usual = found
        gc.set_threshold(_NEVER)
        return convert(message)
    finally:
        if gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(_usual)
        _holding.release()
