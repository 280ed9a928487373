"""A host with every feature, on real sockets, is cancelled or stopped part of the way through."""

import contextlib
import functools
import gc
import os

import pytest
import trio

import zlink_trio as zl
from tests.streams.rig import failures
from tests.stress import game
from tests.stress.nodes import Certificate
from tests.support.hosts import make_app
from zlink_trio.connector import open_connector

STRIDE = int(os.environ.get("ZLINK_STRIDE", "23"))
"""Every how many loop passes the interruption is tried. 1 tries them all."""


@pytest.fixture
def new_app(tmp_path, redis_url):
    pem = Certificate(tmp_path, "127.0.0.1").pem

    def configure(prefix, options):
        options.add_location_store(redis_url + prefix)
        options.messaging().secret = "a secret of the test's"
        game.declare(options, pem=pem)

    return lambda prefix: make_app(functools.partial(configure, prefix))


class Fuse(trio.abc.Instrument):
    """Acts after so many passes of the loop."""

    def __init__(self, passes, action):
        self.passes, self.action = passes, action

    def after_io_wait(self, timeout):
        self.passes -= 1
        if self.passes == -1:
            self.action()

    def __enter__(self):
        trio.lowlevel.add_instrument(self)
        return self

    def __exit__(self, *error):
        trio.lowlevel.remove_instrument(self)


async def at_each_moment(attempt, caplog):
    def held():
        return len(os.listdir("/proc/self/fd")), trio.lowlevel.current_statistics().tasks_living

    before, passes = held(), 0
    while True:
        with trio.fail_after(30):
            fuse = await attempt(passes)
        assert held() == before, passes
        assert not failures(caplog.records), passes
        if fuse.passes >= 0:
            break
        passes += STRIDE
    assert passes > 2 * STRIDE
    gc.collect()  # What was left unclosed or unawaited warns now, not in a later test.


@pytest.mark.parametrize("how", ["cancel", "stop"])
async def test_at_any_moment_of_the_start(new_app, how, caplog):
    async def attempt(passes):
        app = new_app(str(passes))
        async with trio.open_nursery() as nursery:
            interrupt = nursery.cancel_scope.cancel if how == "cancel" else app.request_stop
            with Fuse(passes, interrupt) as fuse:
                await nursery.start(app.run)
            assert (await app.stop()).exit_code == 0
        return fuse

    await at_each_moment(attempt, caplog)


async def test_at_any_moment_of_a_stop_that_moves_rooms_and_wallets(new_app, caplog):
    async def attempt(passes):
        app, peer = new_app(str(passes)), new_app(str(passes))
        async with trio.open_nursery() as outer, trio.open_nursery() as nursery:
            await nursery.start(app.run)
            deposit = game.Deposit("a")
            await app.get(zl.SpotClient).request("a", deposit, activate="wallet")
            await outer.start(play, app.get(zl.StreamRuntime).url())
            await outer.start(peer.run)
            outer.start_soon(stop_after, app, peer)
            with Fuse(passes, nursery.cancel_scope.cancel) as fuse, trio.CancelScope(shield=True):
                await app.stop()
        assert app._lifecycle.state is zl.HostState.STOPPED
        return fuse

    async def stop_after(app, peer):
        await app.stop()
        await peer.stop()

    async def play(url, task_status):
        with contextlib.suppress(zl.FrameworkError):
            async with open_connector(url, reconnect=False) as client:
                await client.request(game.Login("a"))
                await client.request(game.Play())
                task_status.started()
                await client.wait_closed()

    await at_each_moment(attempt, caplog)
