"""Logical Multicast: one copy to each node of a channel, then one to each subscribed Spot there.

While a subscriber changes nodes, an event may reach both. Events are numbered for each publisher,
and a Spot takes only numbers above the last that it, or its last node, has heard.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zlink_trio.contracts import NotFound
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.objects.blueprints import Blueprint
from zlink_trio.objects.letters import CAUGHT_UP, EVENT, Letter
from zlink_trio.objects.links import Link, Op

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.spot_cell import SpotCell

_CATCH_UP_SECONDS = 5.0
_PUBLISHERS_KEPT = 16  # By each Spot, of those that are no longer linked.


class Multicast:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._id = uuid.uuid4().hex
        self._published = 0
        self._heard: dict[Link, tuple[str, int]] = {}
        self._subscribers: dict[tuple[str, str, str], list[Blueprint]] = {}
        objects.links.receivers[Op.PUBLISH] = self._event_came
        objects.links.on_loss.append(self._forget)

    def subscribe(self, blueprint: Blueprint) -> None:
        for key in blueprint.subscriptions:
            self._subscribers.setdefault(key, []).append(blueprint)

    def publish(
        self, channel: str, name: str, content_type: str, payload: bytes, args: dict[str, Any]
    ) -> None:
        links = self._objects.links
        local = next((link for link in links.local.values() if link.mesh.joined(channel)), None)
        if local is None:
            raise NotFound(f"this host is in no mesh channel {channel!r}")
        self._published += 1
        fields = (name, content_type, args, self._id, self._published)
        for peer in local.mesh.channel_peers(channel):
            if peer.writable:
                links.of(peer).tell(Op.PUBLISH, fields, payload)
            else:
                self._objects.meters.count_drop(local.mesh.name, "spot", "publish", "backpressure")
        if local.mesh.serves(channel):
            local.tell(Op.PUBLISH, fields, payload)

    def last_heard(self, spot: SpotCell) -> Letter:
        """The letter that ends the events which a moving Spot takes along."""
        return Letter(CAUGHT_UP, spot.key, args=_latest(spot.heard, dict(self._heard.values())))

    def is_news(self, spot: SpotCell, letter: Letter) -> bool:
        publisher, number = letter.args["number"]
        heard = spot.heard = spot.heard or {}
        if number <= heard.get(publisher, 0):
            return False
        heard[publisher] = number
        if len(heard) > _PUBLISHERS_KEPT + len(self._heard):
            linked = dict(self._heard.values())
            del heard[next(gone for gone in heard if gone not in linked)]
        return True

    async def skip_earlier(self, spot: SpotCell) -> None:
        """Keep from a resumed Spot the events on their way here: it may have heard them before."""
        await self._objects.links.barrier(self._objects.links.remote())
        spot.catching_up = None

    def expect(self, spot: SpotCell) -> None:
        """Keep the events for an arriving Spot until those from its last node are in."""
        spot.catching_up = []
        spot.turns.away += 1
        self._objects.later(_CATCH_UP_SECONDS, lambda: self.caught_up(spot, None))

    def caught_up(self, spot: SpotCell, heard: Mapping[str, int] | None) -> None:
        """Without word from its last node, the kept events may be repeats, and are dropped."""
        if spot.starting:
            return  # It is being resumed: this was meant for a stay that has ended.
        letters, spot.catching_up = spot.catching_up, None
        if letters is not None and not spot.gone:
            spot.turns.away -= 1
            spot.heard = _latest(spot.heard, heard)
            for letter in letters if heard is not None else ():
                self._offer(spot, letter)

    def _event_came(self, link: Link, fields: Any, body: bytes, reply_to: ReplyTo) -> None:
        name, content_type, args, publisher, number = fields
        self._heard[link] = (publisher, number)
        args = {**args, "number": (publisher, number)}
        for blueprint in self._subscribers.get((args["channel"], args["topic"], name), ()):
            for spot in blueprint.cells:
                letter = Letter(EVENT, spot.key, name, content_type, body, None, args)
                letter.sender = spot.home
                self._offer(spot, letter)

    def _offer(self, spot: SpotCell, letter: Letter) -> None:
        if spot.catching_up is not None:
            if len(spot.catching_up) < spot.blueprint.factory.max_queued:
                spot.catching_up.append(letter)
            else:
                self._objects.meters.dropped(spot, letter, "backpressure")
            return
        spot.accept(letter)

    def _forget(self, link: Link) -> None:
        self._heard.pop(link, None)


def _latest(ours: dict[str, int] | None, theirs: Mapping[str, int] | None) -> dict[str, int]:
    merged = dict(ours or {})
    for publisher, number in (theirs or {}).items():
        merged[publisher] = max(number, merged.get(publisher, 0))
    return merged
