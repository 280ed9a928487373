"""Each default limit of messaging, at its edge and just past it."""

import contextlib

import pytest
import trio
import trio.testing

import zlink_trio as zl
from tests.mesh.kit import Note, Work, pair_in_memory, tune


@contextlib.contextmanager
def fails_after(seconds, kind):
    began = trio.current_time()
    with pytest.raises(kind):
        yield
    assert seconds <= trio.current_time() - began <= seconds + 0.02


async def test_the_times_that_a_call_waits(autojump_clock):
    async with pair_in_memory(tune(credit_messages=1)) as (net, client, server):
        with fails_after(10, zl.DeadlineExceeded):
            await client.ask(Work(hold=True))
        with fails_after(1, zl.DeadlineExceeded):
            await client.tell(Note())
        net.cut(client.place)
        await trio.sleep(4.9)
        assert client.ready_peers == {"s"}
        await trio.sleep(1.2)
        assert not client.ready_peers
        with fails_after(5, zl.Unavailable):
            await client.ask()
        with fails_after(1, zl.Unavailable):
            await client.get(zl.RouteClient).request("m", "s", Work())
        assert len(server.desk.started) == 1


async def test_credit_for_4096_messages_and_room_for_16384_to_wait(autojump_clock):
    async with pair_in_memory() as (_, client, server), trio.open_nursery() as nursery:
        for _ in range(4096):
            await client.tell(Note(hold=True), timeout=0)

        async def wait_in_line():
            await client.tell(Note(), timeout=60)

        for _ in range(16_384):
            nursery.start_soon(wait_in_line)
        await trio.testing.wait_all_tasks_blocked()
        with fails_after(0, zl.DeadlineExceeded):
            await wait_in_line()
        assert len(server.desk.started) == 4096
        server.desk.release.set()
    assert len(server.desk.started) == 4096 + 16_384


async def test_credit_for_32_mib_in_messages_of_16_mib(autojump_clock):
    async with pair_in_memory() as (_, client, _):
        most = 2**24 - len('{"number":0,"hold":true,"padding":""}')
        with pytest.raises(zl.CapacityExceeded):
            await client.tell(Note(0, True, "x" * (most + 1)))
        head = len('["work","Note","application/json",0]')
        await client.tell(Note(0, True, "x" * most))
        await client.tell(Note(0, True, "x" * (most - 2 * head - 1)))
        await client.tell(Note(0, True), timeout=0)
        with fails_after(1, zl.DeadlineExceeded):
            await client.tell(Note())


async def test_metadata_of_1024_bytes(autojump_clock):
    async with pair_in_memory() as (_, client, server):
        await client.ask(metadata={"k": "v" * 1019})
        assert server.desk.contexts[0].metadata == {"k": "v" * 1019}
        with pytest.raises(zl.ProtocolError, match="takes 1025 bytes"):
            await client.ask(metadata={"k": "v" * 1020})


async def refuse(length: int) -> int:
    raise zl.Rejected("x" * length)


async def test_an_errors_text_is_cut_at_8192_characters(autojump_clock):
    async with pair_in_memory(handlers=[refuse]) as (_, client, _):
        for length in (8192, 8193):
            with pytest.raises(zl.Rejected) as caught:
                await client.ask(length, reply=int)
            assert caught.value.message == "x" * 8192
