"""Mistakes in Spot and actor classes are all reported at startup, by name."""

import dataclasses

import attrs
import pytest

import zlink_trio as zl
from tests.objects.game import Add, Hello, Note, Tally, game
from tests.support.hosts import make_app


class Missing:
    pass


class Plain(zl.Spot):
    pass


class Stateful(zl.Spot):
    state: Tally


class Preset(zl.Spot):
    state: Tally = Tally(10)


@dataclasses.dataclass
class Unannotated:
    score = 0


class KeepsNothing(zl.Spot):
    state: Unannotated


class MigratesLater(Stateful):
    async def migrate_state(self, version, data): ...


class Needy(zl.Spot):
    def __init__(self, missing: Missing):
        pass


class Twice(zl.Spot):
    @zl.handler
    def one(self, message: Note): ...
    @zl.handler
    def two(self, message: Note): ...


class WrongReply(zl.Spot):
    @zl.handler
    def add(self, request: Add) -> str: ...


class NoMessage(zl.Spot):
    @zl.handler
    def add(self): ...


class JoinsItself(zl.Spot):
    @zl.handler
    def hello(self, request: Hello) -> zl.Join[str]: ...


class WithActors(zl.Spot):
    @zl.actor_handler
    def note(self, actor: zl.Actor, message: Note): ...


class Subscriber(zl.Spot):
    @zl.subscription("news", "scores")
    def hear(self, message: Note): ...


class Created(zl.Spot):
    def on_create(self): ...


class WantsTheActor(zl.Spot):
    def on_actor_join(self, actor: zl.Actor): ...


class StatefulEntry(zl.EntrySpot):
    state: Tally


class TickingActor(zl.Actor):
    @zl.timer(1)
    def tick(self): ...


@attrs.define
class Required:
    name: str


class NoDefaults(zl.Spot):
    state: Required


@attrs.define
class Opaque:
    thing: Missing | None = None


class Unencodable(zl.Spot):
    state: Opaque


def spot(cls, **options):
    return lambda mesh: mesh.add_spot_factory("t", cls, **options)


def instance(cls):
    return lambda mesh: mesh.add_instance_spot_factory("t", cls)


async def complaint(*mistakes):
    def configure(options):
        mesh = options.add_route_mesh("game").listen()
        for mistake in mistakes:
            mistake(mesh)

    with pytest.raises(zl.ConfigurationError) as caught:
        async with make_app(configure).running():
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (spot(Missing), ["Missing", "subclass of zl.Spot"]),
        (spot(Needy), ["Needy", "missing", "Missing"]),
        (spot(Twice), ["Twice.one", "Twice.two", "'Note'"]),
        (spot(WrongReply), ["WrongReply.add", "Request[int]"]),
        (spot(NoMessage), ["NoMessage.add", "parameter for its message"]),
        (spot(JoinsItself), ["JoinsItself.hello", "only an actor handler"]),
        (spot(Subscriber), ["Subscriber", "channel('news').server()"]),
        (spot(WantsTheActor), ["WantsTheActor.on_actor_join", "its id"]),
        (spot(NoDefaults), ["NoDefaults.state", "defaults", "name"]),
        (spot(Preset), ["Preset.state", "defaults of Tally"]),
        (spot(KeepsNothing), ["Unannotated", "annotate score"]),
        (spot(MigratesLater), ["MigratesLater.migrate_state", "plain def"]),
        (spot(Unencodable), ["Opaque", "thing"]),
        (spot(Plain, durable=True), ["Plain", "no `state:`"]),
        (spot(Stateful, durable=True), ["Stateful", "cannot be durable"]),
        (spot(Plain, max_actors=0), ["max_actors"]),
        (spot(Plain, idle_timeout=-1), ["idle_timeout"]),
        (spot(Plain, relocation="recreate"), ["zl.Relocation"]),
        (instance(WithActors), ["WithActors.note", "add_spot_factory"]),
        (instance(Subscriber), ["Subscriber.hear", "subscribe"]),
        (instance(Created), ["Created.on_create", "never run"]),
        (lambda mesh: mesh.add_spot_factory("", Plain), ["a type"]),
        (lambda mesh: instance(Plain)(spot(Plain)(mesh)), ["'t'", "twice"]),
        (lambda mesh: mesh.add_entry_spot(StatefulEntry), ["StatefulEntry", "Entry Spot"]),
        (lambda mesh: mesh.add_actor_factory("a", TickingActor), ["TickingActor.tick", "timers"]),
        (lambda mesh: mesh.set_placement(weight=10001), ["weight"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
async def test_a_mistake_is_named(mistake, words):
    text = await complaint(mistake)
    assert [word for word in words if word not in text] == [], text


async def test_all_mistakes_come_at_once():
    text = await complaint(
        spot(Twice, limit=-1),
        lambda mesh: mesh.add_spot_factory("u", Needy).add_actor_factory("a", TickingActor),
    )
    assert [word for word in ("Twice", "limit", "Needy", "TickingActor") if word not in text] == []


async def test_a_client_without_a_mesh_names_the_remedy():
    async def handler(spots: zl.SpotClient) -> None: ...

    app = make_app(lambda options: options.http().listen(0).map_get("/", handler))
    with pytest.raises(zl.ConfigurationError, match="add_route_mesh"):
        async with app.running():
            pass


async def test_an_id_and_a_ref_are_not_mistaken_for_each_other(autojump_clock):
    async with game() as world:
        with pytest.raises(TypeError, match="spot_id="):
            await world.spot_manager.create("room", "meant-as-the-id")
        with pytest.raises(TypeError, match="takes a ref, not a str"):
            await world.spot_manager.close("r")
        with pytest.raises(TypeError, match="spot id must be a str, not int"):
            await world.spots.request(3, Add())


def test_a_timer_needs_a_period():
    with pytest.raises(TypeError, match="needs a period"):
        zl.timer(lambda self: None)
    with pytest.raises(ValueError, match="above 0"):
        zl.timer(0)
