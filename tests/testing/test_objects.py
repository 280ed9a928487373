"""The test kit with Spots, actors and their clients."""

import attrs
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import zlink_trio as zl
from zlink_trio.testing import cluster


@attrs.frozen
class Counts:
    in_state: int
    outside: int


@attrs.frozen
class Count(zl.Request[Counts]):
    pass


@attrs.frozen
class Enter(zl.Request[None]):
    pass


@attrs.frozen
class Login(zl.Request[None]):
    name: str


@attrs.frozen
class Break:
    pass


@attrs.define
class Tally:
    count: int = 0


class Player(zl.Actor):
    state: Tally


class Lobby(zl.EntrySpot):
    @zl.actor_handler(client=True)
    def enter(self, player: Player, request: Enter) -> zl.Join[None]:
        return zl.Join("room", request)


class Room(zl.Spot):
    state: Tally
    forgotten = 0

    @zl.handler
    def count(self, request: Count) -> Counts:
        self.state.count += 1
        self.forgotten += 1
        counts = Counts(self.state.count, self.forgotten)
        self.context.broadcast(counts)
        return counts

    @zl.handler
    def fail(self, message: Break) -> None:
        raise KeyError("a bug")


class Door(zl.Session):
    @zl.handler
    async def login(self, request: Login, actors: zl.ActorManager) -> None:
        await self.context.bind((await actors.get_or_create("player", request.name)).ref)


async def count(request: Count, spots: zl.SpotClient) -> Counts:
    return await spots.request("room", request)


def rooms(options, *, durable=False):
    mesh = options.add_route_mesh("game").listen()
    mesh.add_entry_spot(Lobby).add_actor_factory("player", Player)
    mesh.add_spot_factory("room", Room, durable=durable)


def durable_rooms(options):
    rooms(options, durable=True)


def gateway(options):
    options.add_route_mesh("game").listen()
    options.add_stream_node("edge").listen("tcp://127.0.0.1:0").session(Door)
    options.http().listen("http://127.0.0.1:0").map_post("/count", count)


async def open_room(nodes):
    await nodes.add_node(gateway)
    await nodes.get(zl.SpotManager).get_or_create("room", "room")


async def counted(nodes):
    return (await nodes.http.post("/count", Count())).decode(Counts)


async def player(nodes):
    client = await nodes.connect()
    await client.request(Login("ada"))
    await client.request(Enter())
    return client


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize(("moving", "outside"), [(False, 3), (True, 1)])
async def test_moving_between_turns_exposes_data_outside_state(
    autojump_clock, hosts, moving, outside
):
    async with cluster(rooms, hosts, move_between_turns=moving) as nodes:
        await open_room(nodes)
        assert [await counted(nodes) for _ in range(3)][-1] == Counts(3, outside)


@pytest.mark.parametrize("hosts", [1, 2])
async def test_members_stay_in_a_room_that_moves_between_turns(autojump_clock, hosts):
    async with cluster(rooms, hosts, move_between_turns=True) as nodes:
        await open_room(nodes)
        client = await player(nodes)
        for number in 1, 2, 3:
            await counted(nodes)
            assert (await client.wait_for(Counts)).in_state == number


async def test_a_deploy_keeps_the_room_and_its_client(autojump_clock):
    async with cluster(rooms, 1) as nodes:
        await open_room(nodes)
        client = await player(nodes)
        await counted(nodes)
        await nodes.add_node()
        assert not (await nodes.nodes[0].stop()).forced
        await counted(nodes)
        assert [await client.wait_for(Counts) for _ in range(2)] == [Counts(1, 1), Counts(2, 1)]


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.parametrize(("configure", "status"), [(durable_rooms, 200), (rooms, 404)])
async def test_only_a_durable_room_survives_a_crash(autojump_clock, configure, status, silent):
    async with cluster(configure, 1) as nodes:
        await open_room(nodes)
        await counted(nodes)
        await nodes.add_node()
        await nodes.nodes[0].crash(silent=silent)
        await trio.sleep(20)
        response = await nodes.http.post("/count", Count())
        assert response.status == status
        assert status == 404 or response.decode(Counts) == Counts(2, 1)


async def test_a_second_cluster_resumes_from_the_first_ones_store(autojump_clock):
    store = zl.MemoryStore()
    for number in 1, 2:
        async with cluster(rooms, store=store) as nodes:
            await open_room(nodes)
            assert await counted(nodes) == Counts(number, 1)


async def test_an_error_that_no_caller_hears_of_fails_the_test(autojump_clock):
    async def test():
        async with cluster(rooms) as nodes:
            await open_room(nodes)
            await nodes.get(zl.SpotClient).send("room", Break())

    with pytest.raises(KeyError, match="a bug"):
        await test()


async def test_one_trace_runs_from_http_through_a_spot_to_a_push(autojump_clock):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))

    async with cluster(
        rooms, 1, setup=lambda a: a.monitoring().use_tracer_provider(provider)
    ) as nodes:
        await open_room(nodes)
        client = await player(nodes)
        await trio.sleep(1)
        spans.clear()
        await counted(nodes)
        await client.wait_for(Counts)
        by_id = {span.context.span_id: span for span in spans.get_finished_spans()}
    chain = [next(span for span in by_id.values() if span.name == "stream Counts")]
    while chain[-1].parent:
        chain.append(by_id[chain[-1].parent.span_id])
    assert [span.name for span in reversed(chain)] == [
        "http POST /count",
        "spot Count",
        "spot Count",
        "stream Counts",
    ]
