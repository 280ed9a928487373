"""A cluster under seeded load and faults on the virtual clock, and the rules it must keep.

Run more seeds with ``python -m tests.objects.simulation FIRST COUNT``.
"""

import collections
import contextlib
import itertools
import logging
import random
import sys
import uuid
from unittest import mock

import attrs
import trio
import trio.testing

import zlink_trio as zl
from zlink_trio.testing import Fault, cluster

LEASE = 3.0
LOAD_SECONDS = 20


class Violation(AssertionError):
    pass


def require(holds, rule):
    if not holds:
        raise Violation(rule)


@attrs.define
class Log:
    entries: list[int] = attrs.Factory(list)
    notes: list[int] = attrs.Factory(list)


@attrs.frozen
class Append(zl.Request[int]):
    entry: int
    think: float = 0.0
    release: bool = False


@attrs.frozen
class Note:
    number: int


@attrs.frozen
class Read(zl.Request[Log]):
    pass


@attrs.frozen
class Login(zl.Request[None]):
    name: str


@attrs.frozen
class Enter(zl.Request[None]):
    room: str


@attrs.frozen
class Noted:
    number: int


class Witness:
    """Sees every turn. An instance must never run again once a later one of its id has."""

    def __init__(self):
        self.lives = collections.defaultdict(list)
        self.revived = set()

    def saw(self, instance):
        lives = self.lives[instance.context.id]
        if instance not in lives:
            lives.append(instance)
        elif lives[-1] is not instance:
            self.revived.add(instance.context.id)


class Book(zl.Spot):
    state: Log

    def __init__(self, witness: Witness):
        self.witness = witness

    @zl.timer(0.4)
    def tick(self) -> None:
        self.witness.saw(self)

    @zl.handler
    async def append(self, request: Append) -> int:
        if request.release:
            async with self.context.release_turn():
                await trio.sleep(request.think)
        self.witness.saw(self)
        self.state.entries.append(request.entry)
        position = len(self.state.entries) - 1
        await trio.sleep(request.think)
        return position

    @zl.handler
    def note(self, message: Note) -> None:
        self.state.notes.append(message.number)

    @zl.handler
    def read(self, request: Read) -> Log:
        return self.state


class Player(zl.Actor):
    state: Log


class Serves:
    def __init__(self, witness: Witness, spots: zl.SpotManager):
        self.witness = witness
        self.spots = spots

    @zl.actor_handler
    async def append(self, player: Player, request: Append) -> int:
        self.witness.saw(player)
        player.state.entries.append(request.entry)
        position = len(player.state.entries) - 1
        await trio.sleep(request.think)
        return position

    @zl.actor_handler(client=True)
    def note(self, player: Player, message: Note) -> None:
        player.state.notes.append(message.number)
        player.context.push(Noted(message.number))

    @zl.actor_handler
    def read(self, player: Player, request: Read) -> Log:
        return player.state

    @zl.actor_handler(client=True)
    async def enter(self, player: Player, request: Enter) -> zl.Join[None]:
        await self.spots.get_or_create("room", request.room)
        return zl.Join(request.room, request)


class Lobby(Serves, zl.EntrySpot):
    pass


class Room(Serves, zl.Spot):
    state: Log


class Door(zl.Session):
    def __init__(self, actors: zl.ActorManager):
        self.actors = actors

    @zl.handler
    async def login(self, request: Login) -> None:
        await self.context.bind((await self.actors.get_or_create("player", request.name)).ref)


class Simulation:
    """With ``faults``, only durable promises hold. Without, nothing at all may fail or be lost."""

    def __init__(self, seed, faults):
        self.random = random.Random(seed)
        self.faults = faults
        self.witness = Witness()
        self.entries = itertools.count()
        self.acknowledged = collections.defaultdict(dict)
        self.never_ran = set()
        self.notes_sent = collections.Counter()
        self.pushes = collections.defaultdict(list)
        self.books = ["durable/0", "durable/1", "plain/0", "plain/1"]
        self.players = ["ann", "bob", "cy"]
        self.loading = True

    def base(self, options):
        options.add_location_store(zl.MemoryStore(), lease=LEASE)
        options.services().add_singleton(self.witness)
        return options.add_route_mesh("sim").listen()

    def gateway(self, options):
        self.base(options)
        options.add_stream_node("edge").listen("tcp://127.0.0.1:0").session(Door)

    def host(self, options):
        mesh = self.base(options).add_entry_spot(Lobby)
        mesh.add_instance_spot_factory("durable", Book, durable=True, idle_timeout=0.6)
        mesh.add_instance_spot_factory("plain", Book, idle_timeout=0.6)
        mesh.add_spot_factory("room", Room, durable=self.random_durable, idle_timeout=1)
        mesh.add_actor_factory("player", Player, durable=self.faults or self.random_durable)

    async def run(self):
        self.random_durable = self.random.random() < 0.5
        async with cluster(self.gateway, nodes=2) as self.cluster:
            self.gateways = list(self.cluster.nodes)
            self.hosts = []
            for _ in range(3):
                await self.add_host()
            for name in self.players:
                await self.gateways[0].get(zl.ActorManager).get_or_create("player", name)
            async with trio.open_nursery() as nursery:
                for name in self.books + self.players:
                    for gateway in self.gateways:
                        nursery.start_soon(self.append_to, name, gateway)
                for name in self.books:
                    nursery.start_soon(self.note_to, name)
                for name in self.players:
                    nursery.start_soon(self.play, name)
                nursery.start_soon(self.disturb, nursery)
                await trio.sleep(LOAD_SECONDS)
                self.loading = False
            self.cluster.heal()
            for node in self.cluster.alive:
                node.store.heal()
            await trio.sleep(5 * LEASE)
            await self.check()
            for node in self.hosts:
                require(not (await node.stop()).forced, "a healthy node stops cleanly")

    async def add_host(self):
        node = await self.cluster.add_node(self.host)
        self.hosts.append(node)
        node.store.inject(self.store_rule(0))
        for other in self.cluster.alive:
            if other is not node:
                self.cluster.delay(node, other, seconds=self.lag(), one_way=True)
                self.cluster.delay(other, node, seconds=self.lag(), one_way=True)

    def lag(self):
        return self.random.choice([0, 0.001, 0.01, 0.05])

    def store_rule(self, failure_rate, slow=0.0):
        def rule(call):
            if self.random.random() < failure_rate:
                fails = self.random.choice(["before", "after", "late"])
                return Fault(fails=fails, after=self.random.choice([0, 0.1, 2 * LEASE]))
            held_up = slow if any(key.startswith("state/") for key in call.keys) else 0
            return Fault(before=self.lag() / 5 + held_up, after=self.lag() / 5)

        return rule

    async def pause(self, mean):
        await trio.sleep(self.random.expovariate(1 / mean))

    @contextlib.contextmanager
    def may_fail(self, entry=None):
        try:
            yield
        except zl.FrameworkError as error:
            require(self.faults, f"no call fails at a deploy, but one gave {error!r}")
            if not error.may_have_run:
                self.never_ran.add(entry)

    def call(self, gateway, name, request):
        if name in self.players:
            return gateway.get(zl.ActorClient).request(name, request)
        return gateway.get(zl.SpotClient).request(name, request, activate=name.split("/")[0])

    async def append_to(self, name, gateway):
        while self.loading:
            await self.pause(self.random.choice([0.02, 0.2, 1.0]))
            request = Append(next(self.entries), self.lag() / 2, self.random.random() < 0.2)
            with self.may_fail(request.entry):
                self.acknowledged[name][request.entry] = await self.call(gateway, name, request)

    async def note_to(self, name):
        spots = self.gateways[0].get(zl.SpotClient)
        while self.loading:
            await self.pause(self.random.choice([0.005, 0.05, 1.0]))
            self.notes_sent[name] += 1
            with self.may_fail():
                await spots.send(name, Note(self.notes_sent[name]), activate=name.split("/")[0])

    async def play(self, name):
        async def listen(client):
            with contextlib.suppress(zl.FrameworkError):
                async for noted in client.pushes(Noted):
                    self.pushes[name].append(noted.number)

        while self.loading:
            await self.pause(0.2)
            client = await self.random.choice(self.gateways).connect()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listen, client)
                with self.may_fail():
                    await client.request(Login(name))
                    while self.loading:
                        await self.pause(0.1)
                        self.notes_sent[name] += 1
                        await client.send(Note(self.notes_sent[name]))
                        if self.random.random() < 0.2:
                            await client.request(Enter(f"room/{self.random.randrange(3)}"))
                    await trio.sleep(5)
                nursery.cancel_scope.cancel()

    async def disturb(self, nursery):
        actions = [self.replace, self.replace, self.relocate]
        if self.faults:
            actions += [self.crash, self.isolate, self.isolate, self.split, self.drop, self.flaky]
        while self.loading:
            await self.pause(1.0)
            action, node = self.random.choice(actions), self.random.choice(self.hosts)
            nursery.start_soon(action, node)

    async def take_out(self, node):
        """Replace ``node`` in the list, unless another action has got there first."""
        if node not in self.hosts or len(self.hosts) < 3:
            return False
        self.hosts.remove(node)
        await self.add_host()
        return True

    async def replace(self, node):
        if await self.take_out(node):
            async with trio.open_nursery() as nursery:
                if self.faults and self.random.random() < 0.5:
                    nursery.start_soon(self.crash_soon, self.random.choice([node, self.hosts[-1]]))
                result = await node.stop()
            require(self.faults or not result.forced, "a deploy stops cleanly")

    async def relocate(self, node):
        if await self.take_out(node):
            result = await node.get(zl.FrameworkRuntime).relocate()
            require(self.faults or not result.blocked, f"relocate() gave {result}")
            await self.pause(0.5)
            await node.stop()

    async def crash_soon(self, node):
        await self.pause(0.05)
        if node in self.hosts:
            await self.crash(node)
        else:
            await node.crash()

    async def crash(self, node):
        if node in self.hosts:
            self.hosts.remove(node)
            await node.crash(silent=self.random.random() < 0.5)
            await self.add_host()

    async def isolate(self, node):
        """The node loses the store while a write may be on its way, and perhaps its peers too."""
        node.store.inject(self.store_rule(0, slow=2.5 * LEASE))
        await self.pause(0.3)
        node.store.cut()
        if self.random.random() < 0.7:
            self.cluster.cut(node)
            self.cluster.drop(node)
        await trio.sleep(self.random.choice([0.5, 2, 3]) * LEASE)
        self.cluster.heal(node)
        node.store.inject(self.store_rule(0))

    async def split(self, node):
        other = self.random.choice(self.cluster.alive)
        self.cluster.cut(node, other, one_way=self.random.random() < 0.5)
        await self.pause(4)
        self.cluster.heal(node, other)

    async def drop(self, node):
        self.cluster.drop(node)

    async def flaky(self, node):
        node.store.inject(self.store_rule(0.3))
        await self.pause(3)
        node.store.inject(self.store_rule(0))

    async def check(self):
        require(not self.witness.revived, f"an old owner ran again: {self.witness.revived}")
        for name in self.books + self.players:
            log = await self.call(self.gateways[1], name, Read())
            require(len(set(log.entries)) == len(log.entries), f"{name}: applied twice")
            require(self.never_ran.isdisjoint(log.entries), f"{name}: 'not run' had run")
            require(len(set(log.notes)) == len(log.notes), f"{name}: a note ran twice")
            pushes = self.pushes[name]
            require(pushes == sorted(set(pushes)), f"{name}: pushes repeated or reordered")
            require(set(pushes) <= set(log.notes), f"{name}: a push left before its commit")
            if not (self.faults and name.startswith("plain")):
                for entry, position in self.acknowledged[name].items():
                    kept = log.entries[position : position + 1] == [entry]
                    require(kept, f"{name}: an acknowledged write is lost")
            if not self.faults:
                require(log.notes == sorted(log.notes), f"{name}: notes are reordered")
                require(len(log.notes) == self.notes_sent[name], f"{name}: a note is lost")
                require(name not in self.players or pushes == log.notes, f"{name}: a push is lost")


def simulate(seed, *, faults):
    """Run one seed. Gives how many writes were acknowledged, or raises ``Violation``."""
    ids = random.Random(seed)
    simulation = Simulation(seed, faults)

    def seeded_uuid():
        return uuid.UUID(int=ids.getrandbits(128), version=4)

    # trio shuffles each batch of tasks; this is the switch that pytest-trio uses for Hypothesis.
    with (
        mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch("trio._core._run._r", random.Random(seed)),
        mock.patch("uuid.uuid4", seeded_uuid),
    ):
        trio.run(simulation.run, clock=trio.testing.MockClock(autojump_threshold=0))
    return sum(map(len, simulation.acknowledged.values()))


if __name__ == "__main__":
    logging.getLogger("zlink").setLevel(logging.ERROR)
    first, count = map(int, sys.argv[1:3])
    for seed in range(first, first + count):
        for faults in (False, True):
            try:
                outcome = simulate(seed, faults=faults)
            except Exception as error:
                outcome = repr(error)
            print(f"seed {seed}, faults={faults}: {outcome}", flush=True)
