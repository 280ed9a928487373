"""The application that the simulation runs. It records all that is done to it in its state."""

import collections

import attrs
import trio

import zlink_trio as zl

SEATS = 2


@attrs.define
class Log:
    entries: list[int] = attrs.Factory(list)
    notes: list[int] = attrs.Factory(list)
    reminded: list[int] = attrs.Factory(list)
    events: list[int] = attrs.Factory(list)
    gifts: dict[str, int] = attrs.Factory(dict)  # A player's by room, and a room's by player.
    present: list[str] = attrs.Factory(list)


@attrs.frozen
class Append(zl.Request[int]):
    entry: int
    think: float = 0.0
    release: bool = False


@attrs.frozen
class Botch(zl.Request[None]):
    entry: int


@attrs.frozen
class Note:
    number: int


@attrs.frozen
class Remind(zl.Request[None]):
    number: int
    delay: float


@attrs.frozen
class Event:
    number: int


@attrs.frozen
class Read(zl.Request[Log]):
    pass


@attrs.frozen
class Enter(zl.Request[None]):
    room: str | None  # None for any match.


@attrs.frozen
class Give(zl.Request[None]):
    think: float


@attrs.frozen
class Leave(zl.Request[None]):
    close: bool


@attrs.frozen
class Noted:
    number: int


class Witness:
    """Sees every turn. An instance must never run again once a later one of its id has."""

    def __init__(self):
        self.lives = collections.defaultdict(list)
        self.revived = set()
        self.overfull = set()
        self.rooms = {}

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
    def botch(self, request: Botch) -> None:
        self.state.entries.append(request.entry)
        raise zl.Rejected("on second thought")

    @zl.handler
    def note(self, message: Note) -> None:
        self.state.notes.append(message.number)

    @zl.handler
    def remind(self, request: Remind) -> None:
        self.context.start_timer(str(request.number), self.ring, delay=request.delay)

    def ring(self, tick: zl.Tick) -> None:
        self.state.reminded.append(int(tick.name))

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
        if request.room is None:
            return zl.Join.any("match", request)
        await self.spots.get_or_create("room", request.room)
        return zl.Join(request.room, request)


class Lobby(Serves, zl.EntrySpot):
    @zl.actor_handler(client=True)
    def give(self, request: Give) -> None:
        pass

    @zl.actor_handler(client=True)
    def leave(self, request: Leave) -> None:
        pass


class Room(Serves, zl.Spot):
    state: Log

    def on_initialize(self) -> None:
        self.witness.rooms[self.context.id] = self.context.ref.type

    def on_actor_joined(self, name: str) -> None:
        self.witness.saw(self)
        self.state.present.append(name)
        if self.context.key is not None and len(self.context.actors) > SEATS:
            self.witness.overfull.add(self.context.id)

    def on_actor_left(self, name: str) -> None:
        if name in self.state.present:
            self.state.present.remove(name)

    @zl.actor_handler(client=True)
    async def give(self, player: Player, request: Give) -> None:
        """Two objects' state in one turn: both changes are kept, or neither."""
        self.witness.saw(self)
        for state, other in (player.state, self), (self.state, player):
            state.gifts[other.context.id] = state.gifts.get(other.context.id, 0) + 1
            await trio.sleep(request.think)

    @zl.actor_handler(client=True)
    def leave(self, player: Player, request: Leave) -> None:
        if request.close:
            self.context.close()
        else:
            self.context.leave(player)

    @zl.handler
    def read_room(self, request: Read) -> Log:
        return self.state


class ListeningRoom(Room):
    @zl.subscription("news", "all")
    def hear(self, event: Event) -> None:
        self.state.events.append(event.number)
