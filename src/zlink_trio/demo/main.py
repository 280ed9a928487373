"""Runs both nodes in one process. They share a store in memory, and talk over the mesh."""

import signal
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial

import trio

import zlink_trio as zl
from zlink_trio.demo.api import api_node
from zlink_trio.demo.play import play_node


def run(port: int) -> int:
    """Serve on ``port`` of this machine until SIGINT or SIGTERM. Returns the exit code."""
    try:
        return trio.run(_serve, port)
    except zl.ConfigurationError as error:
        print(f"zlink-trio: {error}", file=sys.stderr)
        return 1


async def _serve(port: int) -> int:
    store = zl.MemoryStore()

    def node(configure: Callable[[zl.Options], None]) -> zl.App:
        app = zl.App()
        app.add_zlink_framework(lambda options: options.add_location_store(store))
        app.add_zlink_framework(configure)
        return app

    play, api = node(play_node), node(partial(api_node, port=port))
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with play.running(), api.running():
            print(f"Tic-tac-toe is at {api.get(zl.HttpRuntime).url}/ (Ctrl-C stops it)", flush=True)
            await anext(signals)
        await _discard(signals)
    return max([(await app.stop()).exit_code for app in (api, play)])


async def _discard(signals: AsyncIterator[int]) -> None:
    """trio would deliver a second Ctrl-C again, and end a clean stop with a traceback."""
    with trio.move_on_after(0.01):
        async for _ in signals:
            pass
