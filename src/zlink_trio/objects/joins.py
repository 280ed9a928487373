"""A join: the room admits the actor and holds a seat, then the actor goes there.

No step holds two turns at once, so two actors can swap rooms without a deadlock.
"""

from __future__ import annotations

import contextlib
import uuid
from collections import deque
from math import inf
from typing import TYPE_CHECKING, Any, Final, TypeAlias

import attrs
import orjson
import trio

from zlink_trio.contracts import (
    CapacityExceeded,
    FrameworkError,
    InvalidOperation,
    NotFound,
    TypeMismatch,
    Unavailable,
)
from zlink_trio.mesh.waiter import ReplyTo, Waiter
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import callbacks, membership
from zlink_trio.objects.base import Join
from zlink_trio.objects.blueprints import INSTANCE
from zlink_trio.objects.edge import Push
from zlink_trio.objects.letters import ADMIT, CLIENT_REQUEST, JOIN, PING, REQUEST, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.records import ACTOR, SPOT, key_of, label
from zlink_trio.objects.turns import Turn, hold

if TYPE_CHECKING:
    from zlink_trio.objects.cells import ActorCell, SpotCell

Encoded: TypeAlias = tuple[str, str, bytes]  # Packet name, content type, payload.

MAX_MISSED: Final = 4096


class Seat(Alarm):
    """A place held for an accepted actor. It keeps the room on this node until the actor is in.

    Broadcasts made meanwhile are kept, so that the join's reply and the later pushes leave no gap.
    """

    __slots__ = ("actor_id", "actor_type", "missed", "spot", "taken", "token")

    def __init__(self, spot: SpotCell, actor_id: str, actor_type: str, deadline: float) -> None:
        super().__init__(spot.objects.alarms)
        self.spot = spot
        self.actor_id = actor_id
        self.actor_type = actor_type
        self.token = uuid.uuid4().hex
        self.missed: deque[Push] = deque(maxlen=MAX_MISSED)
        self.taken = False
        spot.seats[actor_id] = self
        spot.turns.away += 1
        self.set(deadline)

    def take(self) -> None:
        """The actor is coming: from here on, the seat does not time out."""
        self.taken = True
        self.clear()

    def close(self) -> None:
        self.spot.turns.away -= 1

    def withdraw(self) -> None:
        """Free the seat without a word to the room."""
        self.take()
        self.close()
        membership.free_seat(self.spot, self.actor_id)

    def ring(self) -> None:
        self.give_up()

    def give_up(self) -> None:
        self.take()
        self.spot.objects.spawn(self._abort)

    async def _abort(self) -> None:
        spot = self.spot
        with contextlib.suppress(Unavailable):
            async with hold(spot) as turn:
                self.withdraw()
                async with spot.objects.moves.stand_in(self.actor_type, self.actor_id) as actor:
                    await callbacks.notify(turn, spot, "on_actor_left", actor)


def find_seat(link: Link, args: Any) -> Seat | None:
    """The free seat that ``[spot key, actor id, token]`` names."""
    spot: Any = link.objects.cells.get(args[0])
    seat: Seat | None = spot and spot.seats.get(args[1])
    return seat if seat and seat.token == args[2] and not seat.taken else None


def unseat(link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
    if seat := find_seat(link, args):
        seat.give_up()


async def admit(turn: Turn, letter: Letter) -> None:
    """The room's side. The reply's head says where the seat is, or that there is none."""
    spot: SpotCell = letter.cell
    objects = spot.objects
    args = letter.args
    actor_id = args["actor"]
    if spot.blueprint.kind == INSTANCE:
        raise TypeMismatch(f"{label(spot.key)} is an Instance Spot, which takes no actors")
    if args.get("pool_type", spot.blueprint.type) != spot.blueprint.type:
        raise TypeMismatch(f"{label(spot.key)} is no {args['pool_type']!r}")
    blueprint = objects.blueprints.get(ACTOR + args["actor_type"])
    if blueprint is None or not args["mesh"] == blueprint.mesh == spot.blueprint.mesh:
        raise InvalidOperation(
            f"the node of {label(spot.key)} has no actor type {args['actor_type']!r} in this mesh"
        )
    if spot.seats.get(actor_id) is not None:
        await _wait_for_old_seat(turn, spot, actor_id, letter.deadline)
    member = actor_id in spot.members
    # The join that a room was made for gets past its lock, or it would make one after another.
    barred = spot.locked and "pool" in args and "founder" not in args
    if not member and (barred or not (spot.live and spot.has_free_seat)):
        if "pool" in args:
            letter.reply(b"null")
            return
        if not spot.live:
            raise Unavailable(f"{label(spot.key)} is closing")
        raise CapacityExceeded(f"{label(spot.key)} is full")
    spot.admitting += not member
    try:
        content_type, body = await callbacks.ask(spot, "on_actor_join", letter, actor_id=actor_id)
    finally:
        spot.admitting -= not member
    turn.settle()
    where = None
    if not member:
        seat = Seat(spot, actor_id, blueprint.type, letter.deadline)
        where = (spot.home.node, (spot.key, actor_id, seat.token))
        objects.pools.update(spot)
    head = orjson.dumps({"seat": where, "content": content_type.decode()})

    def not_saved(error: FrameworkError) -> None:
        if where is not None and (seat := find_seat(spot.home, where[1])):
            seat.withdraw()  # The acceptance itself was rolled back.
        letter.fail(error)

    if spot.durable:
        turn.emit(letter.reply, (head, body), not_saved, settled=True)
    else:
        turn.emit(letter.reply, (head, body), letter.fail, settled=True)


async def _wait_for_old_seat(turn: Turn, spot: SpotCell, actor_id: str, deadline: float) -> None:
    """The actor's last join, into or out of this room, has yet to give its seat back."""
    async with turn.released():
        with trio.move_on_at(deadline):
            while spot.seats.get(actor_id) is not None and not spot.gone:
                await trio.sleep(0.005)
    if spot.seats.get(actor_id) is not None:
        raise Unavailable(f"an earlier join of actor {actor_id!r} is still being undone")


@attrs.frozen
class Admission:
    seat: tuple[str, Any] | None  # The room's node, and the seat there; None for a member.
    content_type: bytes
    reply: bytes


async def follow(turn: Turn, letter: Letter, wanted: Join[Any]) -> None:
    """Carry out the ``Join`` that a handler returned."""
    cell = letter.cell
    if cell.blueprint.namespace is SPOT:
        raise InvalidOperation("only an actor handler can return zl.Join")
    await join(turn, letter, wanted, cell.objects.encode_optional(wanted.request))


async def join(turn: Turn, letter: Letter, wanted: Join[Any], request: Encoded) -> None:
    """The actor's side. Its later letters wait until this has answered ``letter``."""
    actor: ActorCell = letter.cell
    objects = actor.objects
    deadline = min(letter.deadline, objects.alarms.now() + actor.home.timeout)
    admission = None
    try:
        async with turn.released():
            # The room's turn is not held, but the actor's is: a call back to it is still a cycle.
            args = {
                "actor": actor.id,
                "actor_type": actor.blueprint.type,
                "mesh": actor.blueprint.mesh,
                "chain": turn.chain(),
                "accept": letter.content_type or request[1] or "application/json",
                **objects.meters.carrier("spot", request[0] or "join"),
            }

            async def knock(spot_id: str, create: bool) -> Admission | None:
                key = key_of(SPOT, spot_id)
                activate = wanted.spot_type if create else None
                sent = Letter(ADMIT, key, *request, activate, dict(args), None, deadline)
                head, body = await objects.router.ask(sent)
                answer = orjson.loads(head)
                return answer and Admission(answer["seat"], answer["content"].encode(), body)

            if wanted.spot_type:
                args |= {"pool": wanted.key, "pool_type": wanted.spot_type}
                admission = await objects.pools.seat(wanted.spot_type, wanted.key, knock, deadline)
            else:
                admission = await knock(wanted.spot_id, False)
        assert admission is not None
        if admission.seat is not None:
            await _go(turn, actor, *admission.seat, deadline)
    except FrameworkError as error:
        if admission is not None and admission.seat is not None:
            node, seat = admission.seat
            if link := objects.links.find(actor.blueprint.mesh, node):
                link.tell(Op.UNSEAT, seat)
            error.may_have_run = True
        raise
    answers = letter.verb in (REQUEST, CLIENT_REQUEST, JOIN)
    reply = (admission.content_type, admission.reply) if answers else (b"", b"")
    if turn.holding and not actor.gone:
        turn.emit(letter.reply, reply, letter.fail, settled=True)
    else:
        letter.reply(*reply)


async def _go(turn: Turn, actor: ActorCell, node: str, seat_name: Any, deadline: float) -> None:
    objects = actor.objects
    while (link := objects.links.find(actor.blueprint.mesh, node)) is None:
        if objects.alarms.now() >= deadline:
            raise Unavailable("the room's node cannot be reached", detail=f"node {node}")
        with trio.move_on_at(deadline):
            await objects.links.changed.wait()
    if link is not actor.home:
        await _emigrate(turn, actor, link, seat_name, deadline)
        return
    seat = find_seat(link, seat_name)
    if seat is None:
        raise Unavailable("the seat was not taken in time")
    seat.take()
    try:
        await membership.depart(turn, actor)
    except FrameworkError:
        seat.give_up()
        raise
    await membership.enter(actor, seat.spot, seat)


async def _emigrate(turn: Turn, actor: ActorCell, link: Link, seat: Any, deadline: float) -> None:
    """Leave first, so that what ``on_actor_left`` does to the actor's state goes along.

    That callback cannot be taken back, so a trial finds beforehand most of what could fail.
    """
    objects = actor.objects
    source = actor.spot
    if source is None:
        raise Unavailable(f"{label(actor.key)} is no longer on this node")
    told = "on_actor_left" in source.blueprint.callbacks
    if told:
        await objects.moves.try_out(turn, actor, link, deadline)
    await membership.depart(turn, actor)
    way_back = None
    if not (source.is_entry or source.gone):
        way_back = Seat(source, actor.id, actor.blueprint.type, inf)
    # This goes ahead of the actor's other letters, and is answered once it has taken its seat.
    seated = Waiter(objects.alarms, deadline + link.timeout)
    ping = Letter(PING, actor.key, reply_to=seated)
    try:
        async with hold(actor, upstream=turn.chain()) as own:
            await objects.moves.send(own, [actor], link, deadline, seat=seat, first=ping)
    except FrameworkError:
        await membership.enter(actor, source, way_back, tell_spot=told)
        raise
    if way_back is not None:
        way_back.withdraw()
    await objects.moves.clean_up([actor])
    try:
        await seated.wait()
    except NotFound:  # Said of a stored actor too, since a PING resumes nothing.
        raise Unavailable("the room's node was lost as the actor arrived") from None
