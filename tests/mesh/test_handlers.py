"""Handler groups, filters, metadata and unknown packets."""

import contextlib
import sys

import attrs
import pytest

import zlink_trio as zl
from tests.mesh.kit import Desk, Done, Note, Work, caller, member
from tests.support.hosts import until


@attrs.frozen
class Stray:
    pass


async def test_an_unknown_packet_is_refused_or_dropped_and_the_next_call_works(start, caplog):
    server = await start("s", member())
    client = await start("c", caller(server))
    await client.tell(Stray())
    await until(lambda: "no handler takes 'Stray'" in caplog.text)
    with pytest.raises(zl.NotFound, match="Stray") as caught:
        await client.ask(Stray(), reply=Done)
    assert "Stray" not in caught.value.message
    assert not caught.value.may_have_run
    assert (await client.ask()).by == "s"


@pytest.mark.parametrize(
    ("action", "error", "level"),
    [
        (zl.UnknownPacket.LOG_AND_DROP, zl.DeadlineExceeded, ["WARNING"]),
        (zl.UnknownPacket.DROP, zl.DeadlineExceeded, []),
        (zl.UnknownPacket.RAISE, zl.InternalFailure, ["ERROR"]),
    ],
)
async def test_the_action_for_unknown_packets_is_settable(start, caplog, action, error, level):
    node = await start("s", member(), lambda o: o.handlers().on_unknown_packet(request=action))
    with pytest.raises(error):
        await node.ask(Stray(), reply=Done, timeout=0.05)
    assert [r.levelname for r in caplog.records if r.name == "zlink.mesh"] == level


async def test_a_group_is_reachable_only_where_it_is_attached(start):
    async def stray(message: Stray) -> int:
        return 1

    def configure(options):
        options.handlers().group("private").add(stray).add(stray, packet_name="Work")
        options.add_route_mesh("other").channel("private").server().add_handler_group("private")

    node = await start("s", member(), configure)
    channels = node.get(zl.ChannelClient)
    assert await channels.request("private", Stray(), reply=int) == 1
    assert await channels.request("private", Work(), reply=int) == 1
    with pytest.raises(zl.NotFound):
        await node.ask(Stray(), reply=int)


async def test_a_packet_may_have_a_request_handler_and_a_send_handler(start):
    async def asked(message: Note) -> str:
        return "asked"

    node = await start("s", member(handlers=[asked]))
    await node.tell(Note(1))
    assert await node.ask(Note(2), reply=str) == "asked"
    assert node.desk.started == [1]


async def test_marked_handlers_are_discovered_in_a_package(start, tmp_path, monkeypatch):
    package = tmp_path / "shop_handlers"
    (package / "deep").mkdir(parents=True)
    (package / "__init__.py").write_text("from shop_handlers.deep.text import Shout")
    (package / "__main__.py").write_text("raise SystemExit")
    (package / "deep" / "__init__.py").write_text("")
    (package / "deep" / "text.py").write_text(
        "import zlink_trio as zl\n"
        "@zl.handler_group('desk')\n"
        "class Shout:\n"
        "    def handle(self, text: str) -> str: return text.upper()\n"
        "class Unmarked(Shout): pass\n"
        "@zl.handler_group('desk')\n"
        "async def double(number: int) -> int: return 2 * number\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    node = await start("s", member(), lambda options: options.handlers().discover("shop_handlers"))
    assert (await node.ask("hi", reply=str), await node.ask(4, reply=int)) == ("HI", 8)
    assert "shop_handlers.__main__" not in sys.modules


class Trail(list):
    pass


async def test_filters_wrap_the_handler_in_order_and_share_its_scope(start):
    trails = []

    @contextlib.contextmanager
    def trail():
        trails.append(Trail())
        yield trails[-1]
        trails[-1].append("closed")

    class Outer:
        def __init__(self, trail: Trail):
            self._trail = trail

        async def handle(self, context: zl.MessageContext, next: zl.Next):
            self._trail.append(f"outer {context.kind} {context.packet_name}")
            await next()
            self._trail.append("outer done")

    async def inner(next: zl.Next, trail: Trail):
        trail.append("inner")
        await next()

    def handle(message: Stray, trail: Trail) -> int:
        trail.append("handler")
        return 5

    def configure(options):
        options.services().add_scoped(Trail, trail)
        options.handlers().add_filter(Outer).add_filter(inner)

    node = await start("s", member(handlers=[handle]), configure)
    assert await node.ask(Stray(), reply=int) == 5
    assert trails == [["outer request Stray", "inner", "handler", "outer done", "closed"]]


async def test_a_filter_can_refuse_but_cannot_answer_or_repeat(start):
    async def misbehave(context: zl.MessageContext, next: zl.Next):
        match context.metadata.get("do"):
            case "skip":
                return Done("the filter")
            case "raise":
                raise zl.NotFound("no such tenant")
            case "twice":
                await next()
        with contextlib.suppress(zl.AlreadyExists):
            await next()

    async def fails(message: Stray) -> Done:
        raise zl.AlreadyExists

    node = await start("s", member(handlers=[fails]), lambda o: o.handlers().add_filter(misbehave))
    await node.tell(Note(1), metadata={"do": "skip"})
    for do, kind, ran in (
        ("skip", zl.Rejected, False),
        ("raise", zl.NotFound, False),
        ("twice", zl.InvalidOperation, True),
    ):
        with pytest.raises(kind) as caught:
            await node.ask(Work(2), metadata={"do": do})
        assert caught.value.may_have_run is ran
    assert node.desk.started == [2]
    with pytest.raises(zl.AlreadyExists):
        await node.ask(Stray(), reply=Done)


@pytest.mark.parametrize(("keys", "inherited"), [((), {}), (("tenant",), {"tenant": "é\n"})])
async def test_metadata_reaches_a_nested_call_only_by_policy(start, keys, inherited):
    async def outer(
        message: Stray, channels: zl.ChannelClient, context: zl.MessageContext, desk: Desk
    ) -> Done:
        desk.contexts.append(context)
        return await channels.request("work", Work())

    server = await start("s", member(handlers=[outer]), lambda o: o.metadata().forward(*keys))
    client = await start("c", caller(server))
    sent = {"tenant": "é\n", "token": "t"}
    await client.ask(Stray(), reply=Done, metadata=sent)
    first, second = server.desk.contexts
    assert (first.metadata, second.metadata) == (sent, inherited)
    assert server.get(zl.MetadataPolicy).can_forward("tenant") is bool(keys)
    with pytest.raises(TypeError):
        first.metadata["tenant"] = "other"
    for bad in ({"big": "x" * 1024}, {"nul": "\0"}, {"number": 1}):
        with pytest.raises(zl.ProtocolError, match="metadata"):
            await client.ask(metadata=bad)
