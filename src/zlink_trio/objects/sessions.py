"""The owner's side of a binding: which session an actor has, and the pushes that go to it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import inf
from typing import TYPE_CHECKING

from zlink_trio.contracts import (
    AlreadyExists,
    CapacityExceeded,
    InvalidOperation,
    NotFound,
    Unavailable,
)
from zlink_trio.objects import callbacks
from zlink_trio.objects.actor_cell import ActorCell, Attachment
from zlink_trio.objects.edge import Push, Unbound
from zlink_trio.objects.letters import DISCONNECT, UNBIND, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.records import label
from zlink_trio.objects.spot_cell import SpotCell

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.turns import Turn


class Sessions:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._by_gateway: dict[Link, dict[ActorCell, None]] = {}
        objects.links.on_loss.append(self._gateway_lost)

    def attach(self, actor: ActorCell, attachment: Attachment) -> None:
        actor.attachment = attachment
        actor.had_session = True
        actor.clear()
        self.tune_in(actor)
        self._by_gateway.setdefault(attachment.link, {})[actor] = None
        if not attachment.link.alive:
            self._gateway_lost(attachment.link)

    def detach(self, actor: ActorCell) -> None:
        if actor.attachment is not None:
            self.tune_out(actor)
            self._by_gateway.get(actor.attachment.link, {}).pop(actor, None)
            actor.attachment = None

    def tune_in(self, actor: ActorCell) -> None:
        """Add the actor's session to those that its Spot's broadcasts reach."""
        if (attachment := actor.attachment) is not None and (spot := actor.spot) is not None:
            spot.audience.setdefault(attachment.link, {})[actor.id] = attachment.id
            spot.max_payload = min(spot.max_payload, attachment.max_payload)

    def tune_out(self, actor: ActorCell) -> None:
        if (attachment := actor.attachment) is not None and (spot := actor.spot) is not None:
            del spot.audience[attachment.link][actor.id]
            if not spot.audience[attachment.link]:
                del spot.audience[attachment.link]
            if not spot.audience:
                spot.max_payload = inf

    def cut(self, actor: ActorCell, reason: Unbound, text: str = "") -> None:
        """End the binding from this side, without a callback."""
        if (attachment := actor.attachment) is not None:
            attachment.link.tell(Op.UNBOUND, (attachment.id, reason, text))
            self.detach(actor)
            if not actor.gone:
                actor.start_grace()

    async def bind(self, turn: Turn, actor: ActorCell, letter: Letter) -> None:
        args = letter.args
        if args["generation"] != actor.generation:
            raise InvalidOperation(f"the ref is to an earlier life of {label(actor.key)}")
        link = self._objects.links.find(actor.blueprint.mesh, args["gateway"])
        if link is None:
            raise Unavailable("the actor's node has no link to this gateway")
        if actor.attachment is not None and actor.attachment.link.alive and not args["replace"]:
            raise AlreadyExists(f"{label(actor.key)} is bound to another session")
        returning = actor.had_session
        actor.had_session = True
        await turn.commit()
        if actor.gone:
            raise Unavailable(f"{label(actor.key)} is no longer on this node")
        self.cut(actor, Unbound.REPLACED)
        self.attach(actor, Attachment(link, args["binding"], args["max_payload"]))
        if returning and actor.spot is not None:
            await callbacks.notify(turn, actor.spot, "on_actor_reconnected", actor)
        turn.emit(letter.reply, (actor.home.node.encode(),), letter.fail, settled=True)

    async def unbind(self, turn: Turn, actor: ActorCell, binding: int) -> None:
        if actor.attachment is None:
            if actor.deadline == inf:  # The session ended before its bind came through.
                actor.start_grace()
        elif actor.attachment.id == binding:
            self.detach(actor)
            actor.start_grace()
            assert actor.spot is not None
            await callbacks.notify(turn, actor.spot, "on_actor_disconnected", actor)

    def check(self, actor: ActorCell, letter: Letter) -> None:
        if actor.attachment is None or actor.attachment.id != letter.args["binding"]:
            raise NotFound("the actor has no such session")
        letter.reply(actor.home.node.encode())

    async def reach(self, turn: Turn, actor: ActorCell, letter: Letter) -> None:
        """Push to the actor's session, or close it, for a caller outside the actor's Spot."""
        attachment = actor.attachment
        if attachment is not None and letter.verb == DISCONNECT:
            notice = (attachment.id, Unbound.CLOSED, letter.args["text"])
            turn.emit(attachment.link.tell, (Op.UNBOUND, notice))
            await self.unbind(turn, actor, attachment.id)
        elif attachment is not None:
            push = Push(letter.name, letter.content_type, letter.payload, *letter.args["push"])
            self.push(turn, attachment, push)
        turn.settle()
        turn.emit(letter.reply, (b"reached" if attachment else b"",), letter.fail, settled=True)

    def push(self, turn: Turn, attachment: Attachment, push: Push) -> None:
        _check_size(push, attachment.max_payload)
        turn.emit(_send, (push, [(attachment.link, [attachment.id])]))

    def broadcast(self, turn: Turn, spot: SpotCell, push: Push, exclude: Collection[str]) -> None:
        _check_size(push, spot.max_payload)
        if exclude:
            audience = [
                (link, [binding for member, binding in ids.items() if member not in exclude])
                for link, ids in spot.audience.items()
            ]
        else:
            audience = [(link, list(ids.values())) for link, ids in spot.audience.items()]
        turn.emit(_send, (push, audience))
        if len(spot.seats) > len(spot.members):
            for actor_id, seat in spot.seats.items():
                if seat is not None and actor_id not in exclude:
                    turn.emit(seat.missed.append, (push,))

    def _gateway_lost(self, link: Link) -> None:
        for actor in self._by_gateway.pop(link, ()):
            assert actor.attachment is not None
            letter = Letter(UNBIND, actor.key, args={"binding": actor.attachment.id})
            actor.home.receive(letter, actor.stay)


def _check_size(push: Push, limit: float) -> None:
    if len(push.payload) > limit:
        raise CapacityExceeded(
            f"the packet {push.name!r} takes {len(push.payload)} bytes, and its session's "
            f"limit is {limit:.0f}"
        )


def _send(push: Push, audience: Iterable[tuple[Link, list[int]]]) -> None:
    for link, bindings in audience:
        args = (push.name, push.content_type, push.latest, push.compress, push.trace, bindings)
        link.tell(Op.PUSH, args, push.payload)
