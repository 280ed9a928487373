"""Mistakes in a set-up fail the start, all at once and before any bind."""

import re

import attrs
import pytest

import zlink_trio as zl
from tests.mesh.kit import Done, Node, Note, Work, member, note, tune, work


@attrs.frozen
class Unencodable:
    value: re.Pattern


async def wrong_reply(request: Work) -> int: ...
async def no_message() -> None: ...
async def bad_message(message: Unencodable) -> None: ...
async def needs_fanout(message: Note, runtime: zl.FanoutRuntime) -> None: ...
async def no_next(context: zl.MessageContext): ...
def sync_filter(next: zl.Next): ...
async def unserved_filter(next: zl.Next, done: Done): ...


def mesh(options):
    return options.add_route_mesh("m")


def server(options):
    return mesh(options).channel("c").server()


def fanout(options):
    return options.add_fanout_channel("c")


MISTAKES = {
    "mesh 'm' is added twice": lambda o: (mesh(o), mesh(o)),
    "a mesh's name must be printable text and not blank": lambda o: o.add_route_mesh(" "),
    "a channel's name must be": lambda o: mesh(o).channel("").client(),
    "declared in mesh 'm' and in fanout": lambda o: (server(o), fanout(o).enable_publisher()),
    "server() or client() (a server may also call) is called twice": (
        lambda o: mesh(o).channel("c").client().server()
    ),
    "needs a role: server() or client()": lambda o: mesh(o).channel("c"),
    "channel 'c' needs a role: server()": lambda o: o.add_client_server_channel("c"),
    "needs a role: enable_publisher()": fanout,
    "enable_publisher() is called twice": lambda o: fanout(o).enable_publisher().enable_publisher(),
    "from 0 to 10000, not 10001": lambda o: server(o).set_weight(10_001),
    "work and work both handle 'Work'": lambda o: server(o).add_handler(work).add_handler(work),
    "handler group 'dsek' has no handlers": lambda o: server(o).add_handler_group("dsek"),
    "wrong_reply returns int": lambda o: server(o).add_handler(wrong_reply),
    "no_message needs one parameter": lambda o: server(o).add_handler(no_message),
    "Unencodable.value": lambda o: server(o).add_handler(bad_message),
    "options.add_fanout_channel()": lambda o: server(o).add_handler(needs_fanout),
    "channel 'c' has no handler": lambda o: fanout(o).enable_subscriber(),
    "has no handler; call add_handler()": lambda o: o.add_client_server_channel("c").server(),
    "call enable_subscriber()": lambda o: fanout(o).enable_publisher().add_handler(note),
    "nobody hears a subscriber's reply": lambda o: fanout(o).enable_subscriber().add_handler(work),
    "topics= is empty": lambda o: fanout(o).enable_subscriber(topics=[]),
    "filter no_next must be async, and have": lambda o: o.handlers().add_filter(no_next),
    "filter sync_filter must be async": lambda o: o.handlers().add_filter(sync_filter),
    "needs Done, which is not registered": lambda o: o.handlers().add_filter(unserved_filter),
    "found no handler": lambda o: o.handlers().discover("tests.mesh.kit"),
    "is no zl.UnknownPacket": lambda o: o.handlers().on_unknown_packet(send="explode"),
    "is over 255 bytes": lambda o: mesh(o).set_routing_id("é" * 128),
    "prefix 'a b' must be": lambda o: mesh(o).set_routing_id_prefix("a b"),
    "has the wrong scheme": lambda o: mesh(o).listen("http://127.0.0.1:1"),
    "needs a port from 0 to 65535": lambda o: mesh(o).listen(70_000),
    "'tcp://127.0.0.1:0' cannot be dialled": lambda o: mesh(o).connect("tcp://127.0.0.1:0"),
    "'tcp://0.0.0.0:1' cannot be dialled": lambda o: mesh(o).connect("tcp://0.0.0.0:1"),
    "pass advertise=": lambda o: mesh(o).listen("tcp://*:0", secret="s"),
    "pass secret=, or insecure=True": lambda o: mesh(o).listen("tcp://[::]:0", advertise="::1"),
    "can be reached from other machines": lambda o: fanout(o).enable_publisher("tcp://0.0.0.0:0"),
    "secret= must be text, and not blank": lambda o: mesh(o).listen(secret=""),
    "the request timeout must be seconds above 0": lambda o: mesh(o).set_request_timeout(0),
    "send_timeout must be seconds above 0": tune(send_timeout=-1),
    "credit_bytes must be 1 to": tune(credit_bytes=0),
    "max_message_bytes must be 1 to 2**30": tune(max_message_bytes=2**30 + 1),
    "at least twice probe_interval": tune(probe_interval=2.51),
    "not -1": lambda o: server(o).set_weight(-1),
    "must be 1-64 of": lambda o: mesh(o).set_routing_id_prefix("a" * 65),
}


@pytest.mark.parametrize("expected", MISTAKES)
async def test_a_mistake_is_named(expected):
    with pytest.raises(zl.ConfigurationError, match=re.escape(expected)):
        await Node("n", MISTAKES[expected]).start_and_stop()


async def test_each_setting_is_allowed_at_its_limit():
    def at_the_limits(options):
        longest = options.add_route_mesh("m" * 255).set_routing_id("é" * 127 + "x")
        longest.channel("c" * 255).server().set_weight(10_000)
        mesh(options).set_routing_id_prefix("a" * 64).channel("c").server().set_weight(0)

    sizes = {"max_message_bytes": 2**30, "credit_messages": 2**30, "credit_bytes": 1}
    node = Node("n", at_the_limits, tune(probe_interval=2.5, **sizes))
    async with node.app.running():
        assert node.mesh.node_id.startswith("a" * 64 + "-")


async def test_all_mistakes_are_reported_together():
    def configure(options):
        server(options).set_weight(-1).add_handler(wrong_reply).add_handler_group("missing")
        options.messaging().max_message_bytes = "large"

    with pytest.raises(zl.ConfigurationError) as caught:
        await Node("n", configure).start_and_stop()
    assert len(caught.value.problems) == 4


@pytest.mark.parametrize(
    ("advertise", "expected"),
    [("localhost", r"tcp://localhost:[1-9]\d+"), ("tcp://localhost:7", "tcp://localhost:7")],
)
async def test_peers_are_told_the_advertised_address(start, advertise, expected):
    node = await start("n", member(advertise=advertise))
    assert re.fullmatch(expected, node.endpoint)
