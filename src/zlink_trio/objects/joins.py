"""A join: the room admits the actor and holds a seat, then the actor goes there.

No step holds two turns at once, so two actors can swap rooms without a deadlock.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import orjson
import trio

from zlink_trio.contracts import (
    CapacityExceeded,
    DataLost,
    FrameworkError,
    InvalidOperation,
    NotFound,
    TypeMismatch,
    Unavailable,
)
from zlink_trio.mesh.waiter import Waiter
from zlink_trio.objects import callbacks, membership
from zlink_trio.objects.base import Join
from zlink_trio.objects.blueprints import INSTANCE, Blueprint
from zlink_trio.objects.holding import hold
from zlink_trio.objects.letters import ADMIT, CLIENT_REQUEST, JOIN, PING, REQUEST, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.pools import Pool
from zlink_trio.objects.records import ACTOR, SPOT, key_of, label
from zlink_trio.objects.seats import Seat, find_seat
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.actor_cell import ActorCell
    from zlink_trio.objects.spot_cell import SpotCell

Encoded: TypeAlias = tuple[str, str, bytes]  # Packet name, content type, payload.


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
    if "state_version" in args and (problem := _cannot_host(spot, blueprint, args)) is not None:
        if "pool" not in args:
            raise problem
        letter.reply(orjson.dumps({"refused": spot.home.node}))
        return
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
    if (actor_id in spot.seats) != member:  # While on_actor_join had released the turn.
        raise Unavailable(f"a later join of actor {actor_id!r} came first", may_have_run=True)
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

    turn.emit(letter.reply, (head, body), not_saved if spot.durable else letter.fail, settled=True)


def _cannot_host(
    spot: SpotCell, actor: Blueprint, args: Mapping[str, Any]
) -> FrameworkError | None:
    """Why the actor could not come to this node, whatever the room says."""
    node, name = f"the node of {label(spot.key)}", f"actor {args['actor']!r}"
    if actor.state is not None and actor.state.version < args["state_version"]:
        return DataLost(f"{node} runs older code than {name} needs")
    if not (ACTOR + args["actor"] in spot.objects.cells or spot.objects.placement.has_room(actor)):
        return CapacityExceeded(f"{node} has no room for {name}")
    return None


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
    if not cell.is_actor:
        raise InvalidOperation("only an actor handler can return zl.Join")
    await join(turn, letter, wanted, cell.objects.encode_optional(wanted.request))


async def join(turn: Turn, letter: Letter, wanted: Join[Any], request: Encoded) -> None:
    """The actor's side. Its later letters wait until this has answered ``letter``."""
    actor: ActorCell = letter.cell
    objects = actor.objects
    deadline = letter.deadline
    if deadline == inf:
        deadline = objects.alarms.now() + actor.home.timeout
    admission = None
    try:
        async with turn.released():
            # The room's turn is not held, but the actor's is: a call back to it is still a cycle.
            args: dict[str, Any] = {
                "actor": actor.id,
                "actor_type": actor.blueprint.type,
                "mesh": actor.blueprint.mesh,
                "state_version": actor.blueprint.state.version if actor.blueprint.state else 0,
                "chain": turn.chain(),
                "accept": letter.content_type or request[1] or "application/json",
                **objects.meters.carrier("spot", request[0] or "join"),
            }

            refused: list[str] = []

            async def knock(spot_id: str, create: bool) -> Admission | None:
                key = key_of(SPOT, spot_id)
                activate = wanted.spot_type if create else None
                given = {**args, "refused": list(refused)}
                sent = Letter(ADMIT, key, *request, activate, given, None, deadline)
                head, body = await objects.router.ask(sent)
                answer = orjson.loads(head)
                if answer and "refused" in answer:  # A new room must go to another node.
                    refused.append(answer["refused"])
                    return None
                return answer and Admission(answer["seat"], answer["content"].encode(), body)

            if wanted.spot_type:
                args |= {"pool": wanted.key, "pool_type": wanted.spot_type}
                pool = Pool(actor.blueprint.mesh, wanted.spot_type, wanted.key)
                admission = await objects.pools.seat(pool, knock, refused, deadline)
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
    if actor.gone:
        letter.reply(*reply)
    else:  # After what the room's on_actor_joined has changed is saved.
        Turn(actor, actor.turns).emit(letter.reply, reply, letter.fail)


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
    if actor.gone:
        raise Unavailable(f"{label(actor.key)} is no longer on this node")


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
    way_back = await membership.depart(turn, actor, keep_seat=not source.is_entry)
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
