"""Hosts that run inside the test's own process."""

import atexit
import functools
import itertools
import random
import socket

import trio

import zlink_trio as zl

_BLOCK = 250


def make_app(*configurers):
    app = zl.App()
    for configure in configurers:
        app.add_zlink_framework(configure)
    return app


@functools.cache
def _own_ports():
    """A block of ports that no other test process uses, below those that port 0 hands out.

    Holding the block's first number as a UDP port is the claim; it ends with the process.
    """
    claim = socket.socket(type=socket.SOCK_DGRAM)
    atexit.register(claim.close)
    bases = range(12_000, 32_000, _BLOCK)
    for base in random.SystemRandom().sample(bases, len(bases)):
        try:
            claim.bind(("127.0.0.1", base))
        except OSError:
            continue
        return itertools.cycle(range(base, base + _BLOCK))
    raise RuntimeError("every block of test ports is claimed")


def free_port():
    """A TCP port that stays free until this test binds it, even with tests in parallel."""
    for port in itertools.islice(_own_ports(), _BLOCK):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("every port of this process's block is in use")


async def until(condition, timeout=20):
    """Wait for ``condition()`` to give something true, and return that."""
    with trio.fail_after(timeout):
        while not (value := condition()):
            await trio.sleep(0.01)
    return value
