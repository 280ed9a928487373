"""What callers do meanwhile. Each load has ``run``, and ``check`` for when all is calm again."""

import contextlib
import itertools

import trio

import zlink_trio as zl
from tests.deploys.rig import Login
from tests.objects.simulation import world
from tests.objects.simulation.stage import require

BOOKS = ["durable/0", "durable/1", "plain/0", "plain/1"]
PLAYERS = ["ann", "bob", "cy", "di"]


class Load:
    """Of one object. ``lasts`` says whether all that it acknowledged must be kept."""

    def __init__(self, stage, name):
        self.stage = stage
        self.name = name
        self.lasts = not (stage.faults and name.startswith("plain"))
        self.numbers = itertools.count(1)

    def require(self, holds, rule):
        require(holds, f"{self.name}: {rule}")

    def call(self, request, gateway=0):
        node = self.stage.gateways[gateway]
        if self.name in PLAYERS:
            return node.get(zl.ActorClient).request(self.name, request)
        kind = self.name.split("/")[0]
        return node.get(zl.SpotClient).request(self.name, request, activate=kind)

    def check_notes(self, log, sent):
        self.require(len(set(log.notes)) == len(log.notes), "a note ran twice")
        if not self.stage.faults:
            self.require(log.notes == sorted(log.notes), "notes are reordered")
            self.require(len(log.notes) == sent, "a note is lost")


class Appends(Load):
    """Two gateways append at once. Some turns of a durable book raise, and must leave nothing."""

    def __init__(self, stage, name):
        super().__init__(stage, name)
        self.acknowledged = {}
        self.never_ran = set()

    async def run(self):
        async with trio.open_nursery() as nursery:
            for gateway in range(2):
                nursery.start_soon(self.append_through, gateway)

    async def append_through(self, gateway):
        stage = self.stage
        while stage.loading:
            await stage.pause(0.02, 0.2, 1.0)
            entry = next(self.numbers)
            with stage.may_fail(lambda entry=entry: self.never_ran.add(entry)):
                if self.name.startswith("durable") and stage.random.random() < 0.1:
                    self.never_ran.add(entry)
                    with contextlib.suppress(zl.Rejected):
                        await self.call(world.Botch(entry), gateway)
                else:
                    request = world.Append(entry, stage.lag() / 2, stage.random.random() < 0.2)
                    self.acknowledged[entry] = await self.call(request, gateway)

    async def check(self):
        entries = (await self.call(world.Read())).entries
        self.require(len(set(entries)) == len(entries), "applied twice")
        self.require(self.never_ran.isdisjoint(entries), "'not run' had run")
        for entry, position in self.acknowledged.items() if self.lasts else ():
            kept = entries[position : position + 1] == [entry]
            self.require(kept, "an acknowledged write is lost")


class Notes(Load):
    sent = 0

    async def run(self):
        spots = self.stage.gateways[0].get(zl.SpotClient)
        while self.stage.loading:
            await self.stage.pause(0.005, 0.05, 1.0)
            self.sent += 1
            with self.stage.may_fail():
                await spots.send(self.name, world.Note(self.sent), activate=self.name.split("/")[0])

    async def check(self):
        self.check_notes(await self.call(world.Read()), self.sent)


class Reminders(Load):
    """One-shot timers."""

    def __init__(self, stage, name):
        super().__init__(stage, name)
        self.acknowledged = set()

    async def run(self):
        while self.stage.loading:
            await self.stage.pause(1.5)
            request = world.Remind(next(self.numbers), self.stage.random.choice([0, 0.1, 1]))
            with self.stage.may_fail():
                await self.call(request)
                self.acknowledged.add(request.number)

    async def check(self):
        await self.call(world.Read())  # Only a message resumes it.
        await trio.sleep(1)
        reminded = (await self.call(world.Read())).reminded
        self.require(len(set(reminded)) == len(reminded), "a timer fired twice")
        self.require(not self.lasts or self.acknowledged <= set(reminded), "a timer is lost")


class Deletes(Load):
    """A book is deleted again and again, while another gateway keeps bringing it about."""

    async def run(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.keep_reading)
            while self.stage.loading:
                await self.stage.pause(0.1, 1.0)
                with self.stage.may_fail():
                    entry = next(self.numbers)
                    await self.call(world.Append(entry))
                    await self.stage.pause(0.01, 1.0)
                    await self.stage.gateways[0].get(zl.SpotManager).delete(self.name)
                    log = await self.call(world.Read())
                    self.require(entry not in log.entries, "deleted state came back")

    async def keep_reading(self):
        while self.stage.loading:
            await self.stage.pause(0.02, 2.0)
            with self.stage.may_fail():
                await self.call(world.Read(), 1)

    async def check(self):
        await self.stage.gateways[0].get(zl.SpotManager).delete(self.name)
        self.require(await self.call(world.Read()) == world.Log(), "deleted state came back")


class Play(Load):
    """A client that talks to its actor and goes from room to room."""

    def __init__(self, stage, name):
        super().__init__(stage, name)
        self.sent = 0
        self.pushes = []

    async def run(self):
        stage = self.stage
        while stage.loading:
            await stage.pause(0.2)
            client = await stage.random.choice(stage.gateways).connect()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.listen, client)
                with stage.may_fail():
                    await client.request(Login(self.name))
                    while stage.loading:
                        await self.step(client)
                    await trio.sleep(5)
                nursery.cancel_scope.cancel()

    async def step(self, client):
        stage = self.stage
        await stage.pause(0.1)
        self.sent += 1
        await client.send(world.Note(self.sent))
        roll = stage.random.random()
        if roll < 0.2:
            room = stage.random.choice(["room/0", "room/1", "room/2", None, None])
            await client.request(world.Enter(room))
        elif roll < 0.4:
            await client.request(world.Give(stage.lag() / 2))
        elif roll < 0.45:
            # A join may meet a room that is closing, and one that is not durable loses its gifts.
            closes = stage.faults and stage.durable_rooms and stage.random.random() < 0.5
            await client.request(world.Leave(closes))

    async def listen(self, client):
        with contextlib.suppress(zl.FrameworkError):
            async for noted in client.pushes(world.Noted):
                self.pushes.append(noted.number)

    async def check(self):
        log = await self.call(world.Read())
        self.check_notes(log, self.sent)
        self.require(self.pushes == sorted(set(self.pushes)), "pushes repeated or reordered")
        self.require(set(self.pushes) <= set(log.notes), "a push left before its commit")
        self.require(self.stage.faults or self.pushes == log.notes, "a push is lost")


class Rooms(Load):
    """Publishes to the rooms, and checks what they and their members have recorded."""

    async def run(self):
        publisher = self.stage.gateways[1].get(zl.SpotPublisher)
        while self.stage.loading:
            await self.stage.pause(0.02, 0.5)
            await publisher.publish("news", "all", world.Event(next(self.numbers)))

    async def check(self):
        stage = self.stage
        self.require(not stage.witness.overfull, "more members than seats")
        actors, spots = map(stage.gateways[0].get, (zl.ActorClient, zl.SpotClient))
        players = {name: await actors.request(name, world.Read()) for name in PLAYERS}
        seated = []
        for room in list(stage.witness.rooms):
            try:
                log = await spots.request(room, world.Read())
            except zl.NotFound:
                log = world.Log()
            seated += log.present
            self.require(len(set(log.events)) == len(log.events), "an event was heard twice")
            self.require(stage.faults or log.events == sorted(log.events), "events are reordered")
            given = {name: p.gifts[room] for name, p in players.items() if room in p.gifts}
            if stage.durable_rooms or not stage.faults:
                self.require(given == log.gifts, f"half a turn of {room} was kept")
        self.require(stage.faults or len(set(seated)) == len(seated), "a player is in two rooms")


def all_loads(stage):
    loads = [Appends(stage, name) for name in BOOKS + PLAYERS]
    loads += [Notes(stage, name) for name in BOOKS]
    loads += [Reminders(stage, name) for name in ("durable/1", "plain/1")]
    loads += [Deletes(stage, name) for name in ("durable/scratch", "plain/scratch")]
    loads += [Play(stage, name) for name in PLAYERS]
    return [*loads, Rooms(stage, "rooms")]
