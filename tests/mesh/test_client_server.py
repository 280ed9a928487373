"""ClientServer channels."""

import pytest

import zlink_trio as zl
from tests.mesh.kit import Note, store
from tests.support.hosts import until


def roles(*, server=True, client=None, weight=100, secret=None):
    def configure(options):
        channel = options.add_client_server_channel("work")
        if server:
            channel.server().listen(secret=secret).set_weight(weight).add_handler_group("desk")
        if client is not None:
            dialling = channel.client(secret=secret)
            for node in client:
                dialling.connect(status(node).endpoint)

    return configure


def status(node):
    return node.get(zl.ClientServerRuntime).status("work")


async def test_manual_and_discovered_servers_are_merged_and_weighted(start, sqlite_url):
    listed = await start("listed", roles(weight=300), store(sqlite_url))
    unlisted = await start("unlisted", roles())
    client = await start("c", roles(server=False, client=[listed, unlisted]), store(sqlite_url))
    await start("idle", roles(server=False, client=[]), store(sqlite_url))
    await until(lambda: status(client).ready_servers == 2 and status(listed).clients == 2)
    served = [(await client.ask()).by for _ in range(8)]
    assert (served.count("listed"), served.count("unlisted")) == (6, 2)
    await until(lambda: len(status(client).servers) == 2)
    assert sorted(one.weights["work"] for one in status(client).servers) == [100, 300]
    assert listed.desk.contexts[0].mesh is None

    await listed.app.stop()
    await client.tell(Note(5))
    await until(lambda: 5 in unlisted.desk.started)


@pytest.mark.parametrize("client", [None, []])
async def test_a_sole_server_can_call_itself(start, client):
    node = await start("s", roles(client=client))
    assert (await node.ask()).by == "s"
    assert status(node).state is zl.TopologyState.READY


async def test_a_host_with_both_roles_counts_its_own_server_once(start, sqlite_url):
    a = await start("a", roles(client=[]), store(sqlite_url))
    await start("b", roles(client=[]), store(sqlite_url))
    a.get(zl.ChannelRuntimeOptions).channel_peers("work").connect(status(a).endpoint)
    await until(lambda: status(a).clients == 2 and status(a).ready_servers == 2)
    assert sorted([(await a.ask()).by for _ in range(4)]) == ["a", "a", "b", "b"]


async def test_a_client_needs_the_servers_secret(start):
    server = await start("s", roles(secret="one"))
    insider = await start("in", roles(server=False, client=[server], secret="one"))
    outsider = await start("out", roles(server=False, client=[server]))
    assert (await insider.ask()).by == "s"
    await until(lambda: "secret=" in status(outsider).servers[0].reason)
    with pytest.raises(zl.Unavailable):
        await outsider.ask(timeout=0.01)
