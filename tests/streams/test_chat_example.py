"""docs/examples/chat.py, as real processes."""

import contextlib

import attrs
import pytest

import zlink_trio as zl
from tests.support.hosts import free_port
from zlink_trio.connector import open_connector


@attrs.frozen
class Login(zl.Request[None]):
    name: str


@attrs.frozen
class Entered:
    members: list[str]
    lines: int


@attrs.frozen
class Enter(zl.Request[Entered]):
    room: str


@attrs.frozen
class Say:
    text: str


@attrs.frozen
class Said:
    name: str
    text: str
    line: int


@attrs.frozen
class Mute(zl.Request[None]):
    pass


class Chat:
    def __init__(self, processes, *options):
        http, tcp = free_port(), free_port()
        self.process = processes.example("chat.py", "--http", http, "--tcp", tcp, *options)
        self.ws, self.tcp = f"ws://127.0.0.1:{http}/stream", f"tcp://127.0.0.1:{tcp}"
        self._ready = f"http://127.0.0.1:{http}/ready"

    async def ready(self):
        await self.process.wait_for_http(self._ready)


@contextlib.asynccontextmanager
async def member(url, name):
    async with open_connector(url, reconnect=False, wait_timeout=20) as client:
        await client.request(Login(name))
        yield client


async def converse(ada, bob):
    assert await ada.request(Enter("tea")) == Entered([], 0)
    await ada.send(Say("first"))
    assert await ada.wait_for(Said) == Said("ada", "first", 1)
    assert await bob.request(Enter("tea")) == Entered(["ada"], 1)
    with pytest.raises(zl.NotFound):
        await bob.request(Mute())
    for line in range(100):
        await bob.send(Say(f"<{line}> 안녕"))
    for client in (ada, bob):
        heard = [await client.wait_for(Said) for _ in range(100)]
        assert heard == [Said("bob", f"<{line}> 안녕", line + 2) for line in range(100)]


async def test_alone(processes):
    chat = Chat(processes)
    await chat.ready()
    async with member(chat.ws, "ada") as ada, member(chat.tcp, "bob") as bob:
        await converse(ada, bob)
        assert await bob.request(Enter("coffee")) == Entered([], 0)
        assert await chat.process.stop() == 0
        assert (await ada.wait_closed()).reason is zl.CloseReason.ServerDrain
    assert "Traceback" not in chat.process.output


async def test_behind_gateways_through_a_deploy_and_a_gateways_crash(processes, sqlite_url):
    old = Chat(processes, "--store", sqlite_url)
    east, west = (Chat(processes, "--store", sqlite_url, "--gateway") for _ in range(2))
    for chat in (old, east, west):
        await chat.ready()
    async with member(east.ws, "ada") as ada:
        async with member(west.tcp, "bob") as bob:
            await converse(ada, bob)

            new = Chat(processes, "--store", sqlite_url)
            await new.ready()
            old.process.signal()
            line = 101
            while old.process.returncode is None:
                line += 1
                await ada.send(Say("still there?"))
                for client in (ada, bob):
                    assert await client.wait_for(Said) == Said("ada", "still there?", line)
            assert old.process.returncode == 0

            await west.process.kill()
            await bob.wait_closed()
        async with member(east.tcp, "bob") as bob:
            await bob.send(Say("back"))
            assert await ada.wait_for(Said) == Said("bob", "back", line + 1)
            async with member(new.ws, "ada") as other_tab:
                assert (await ada.wait_closed()).replaced
                assert await other_tab.request(Enter("tea")) == Entered(["ada", "bob"], line + 1)
    assert "Traceback" not in old.process.output + east.process.output + new.process.output
