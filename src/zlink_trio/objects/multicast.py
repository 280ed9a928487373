"""Logical Multicast: one copy to each node of a channel, then one to each subscribed Spot there.

While a subscriber moves, an event may reach both its nodes. Events are numbered for each publisher,
and the new node skips those that the old one has passed on.
"""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

from zlink_trio.contracts import NotFound
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.objects.blueprints import Blueprint
from zlink_trio.objects.letters import CAUGHT_UP, EVENT, Letter
from zlink_trio.objects.links import Link, Op

if TYPE_CHECKING:
    from zlink_trio.objects.cells import SpotCell
    from zlink_trio.objects.runtime import Objects

_CATCH_UP_SECONDS = 5.0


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
        return Letter(CAUGHT_UP, spot.key, args=dict(self._heard.values()) | (spot.heard or {}))

    def expect(self, spot: SpotCell) -> None:
        """Keep the events for an arriving Spot until those from its last node are in."""
        spot.catching_up = []
        spot.turns.away += 1
        self._objects.later(_CATCH_UP_SECONDS, lambda: self.caught_up(spot, {}))

    def caught_up(self, spot: SpotCell, heard: Any) -> None:
        letters, spot.catching_up = spot.catching_up, None
        if letters is not None and not spot.gone:
            spot.turns.away -= 1
            spot.heard = dict(heard)
            for letter in letters:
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
        if spot.heard:
            publisher, number = letter.args["number"]
            if number <= spot.heard.get(publisher, 0):
                return
            spot.heard.pop(publisher, None)
        spot.accept(letter)

    def _forget(self, link: Link) -> None:
        self._heard.pop(link, None)
