"""Fits Python's cycle collector to a process that holds many long-lived objects.

By default it runs so often that the temporaries of calls in flight reach the oldest generation.
That sets off full collections, each of which stops every room for a walk of the whole heap.
"""

import contextlib
import gc
from collections.abc import Iterator

_DEFAULTS = (700, 2000)  # Up to Python 3.12, and from 3.13.
_YOUNG_OBJECTS = 20_000


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """An application that has set its own threshold keeps it."""
    before = gc.get_threshold()
    ours = (_YOUNG_OBJECTS, *before[1:])
    if before[0] in _DEFAULTS:
        gc.set_threshold(*ours)
    try:
        yield
    finally:
        if gc.get_threshold() == ours:
            gc.set_threshold(*before)
