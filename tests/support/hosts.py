"""Hosts that run inside the test's own process."""

import socket

import trio

import zlink_trio as zl


def make_app(*configurers):
    app = zl.App()
    for configure in configurers:
        app.add_zlink_framework(configure)
    return app


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def until(condition, timeout=20):
    """Wait for ``condition()`` to give something true, and return that."""
    with trio.fail_after(timeout):
        while not (value := condition()):
            await trio.sleep(0.01)
    return value
