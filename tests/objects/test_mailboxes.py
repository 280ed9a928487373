"""Full mailboxes."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, Note, Notes, caller, game, node, stuck, together


def small(remote, **limits):
    return game(*[caller] * remote, node(counter=limits))


async def fill(world, start=0, padding=""):
    """Send until a send times out, and give how many were accepted in all."""
    for number in range(start, start + 2000):
        try:
            await world.spots.send("c", Note(number, padding), timeout=0.5)
        except zl.DeadlineExceeded as error:
            assert not error.may_have_run  # noqa: PT017
            return number
        await trio.sleep(0.001)
    raise AssertionError("the mailbox has no limit")


async def test_a_full_mailbox_refuses_requests(autojump_clock, remote):
    async with small(remote, max_queued=4) as world:
        await world.spots.request("c", Add(0), activate="counter")
        _, *results = await together(
            world.in_spot("c", lambda spot: trio.sleep(1)),
            *(world.spots.request("c", Add()) for _ in range(10)),
        )
        done = [result for result in results if isinstance(result, int)]
        assert done in ([1, 2, 3], [1, 2, 3, 4])  # The sleeper may still have been waiting too.
        for error in results[len(done) :]:
            assert (type(error), error.is_retriable) == (zl.CapacityExceeded, True)
        assert await world.spots.request("c", Add(0)) == len(done)


@pytest.mark.parametrize(
    ("limits", "padding"), [({"max_queued": 8}, ""), ({"max_queued_bytes": 8000}, "x" * 1000)]
)
async def test_a_full_mailbox_pauses_sends_to_it_alone(autojump_clock, remote, limits, padding):
    async with small(remote, **limits) as world:
        async with stuck(world, "c", activate="counter"):
            accepted = await fill(world, padding=padding)
            assert 8 <= accepted <= 10
            await world.spots.send("other", Note(7), activate="counter")
            assert await world.spots.request("other", Notes()) == [7]
        await trio.sleep(0.1)
        await world.spots.send("c", Note(accepted))
        assert await world.spots.request("c", Notes()) == list(range(accepted + 1))


async def test_a_fast_sender_loses_nothing_to_a_slow_spot(autojump_clock, remote):
    async with small(remote, max_queued=4) as world:
        for _ in range(300):
            await world.spots.send("c", Add(), activate="counter")
        await trio.sleep(1)
        assert await world.spots.request("c", Add(0)) == 300


async def test_the_limit_still_holds_after_a_long_silence(autojump_clock):
    async with small(False, max_queued=8) as world, stuck(world, "c", activate="counter"):
        accepted = await fill(world)
        await trio.sleep(250)
        assert await fill(world, accepted) <= accepted + 2


async def test_a_paused_sender_goes_on_when_the_spot_closes(autojump_clock, remote):
    async with small(remote, max_queued=4) as world:

        async def close_later(spot):
            spot.context.close()
            await trio.sleep(2)

        await world.spots.send("c", world.script(close_later), activate="counter")
        await trio.sleep(0.1)
        for number in range(20):
            await world.spots.send("c", Note(number), activate="counter", timeout=5)
            await trio.sleep(0.001)
        assert await world.spots.request("c", Notes()) == list(range(20))
