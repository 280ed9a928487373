"""Brings an object to life on this node: a new one, or one that was stored."""

from __future__ import annotations

import contextlib
import logging
import math
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import trio

from zlink_trio.contracts import (
    CapacityExceeded,
    DataLost,
    DeadlineExceeded,
    FrameworkError,
    TypeMismatch,
    Unavailable,
)
from zlink_trio.contracts.origin import current_origin
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.hosting.signatures import name_of
from zlink_trio.objects import callbacks, membership, orders, presets, retirement
from zlink_trio.objects.actor_cell import ActorCell
from zlink_trio.objects.blueprints import INSTANCE, Blueprint
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.contexts import ActorContext, SpotContext
from zlink_trio.objects.letters import CREATE, REQUEST, SEND, Letter
from zlink_trio.objects.placement import MAX_STARTING
from zlink_trio.objects.records import SPOT, label, split_image, wall_time
from zlink_trio.objects.spot_cell import SpotCell
from zlink_trio.objects.timers import stored_mark
from zlink_trio.objects.turns import Turn

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

log = logging.getLogger("zlink.objects")

START_SECONDS = 60.0
_MAX_READERS = 12  # Nodes that are tried for one stored state.


def new_cell(objects: Objects, blueprint: Blueprint, key: str, stay: str) -> Any:
    return (SpotCell if blueprint.namespace is SPOT else ActorCell)(objects, blueprint, key, stay)


def occupy(cell: Cell, upstream: str = "") -> Turn:
    """Enter a new cell in the host's table. Letters wait until the turn that this gives ends."""
    cell.objects.placement.add(cell)
    cell.turns.busy = True
    return Turn(cell, cell.turns, upstream, holding=True)


def begin(objects: Objects, letter: Letter, stay: str) -> bool:
    """Take a letter that places its object here. If false, it must find another node."""
    placement = objects.placement
    blueprint = placement.blueprint_for(letter.key, letter.args["type"])
    if blueprint is None or not (placement.admits(letter) and placement.has_room(blueprint)):
        here = letter.sender.mesh.node_id
        letter.args = {**letter.args, "refused": [*letter.args.get("refused", ()), here]}
        return False
    if not objects.fence.is_open and letter.reply_to is not None:
        letter.fail(Unavailable(f"{label(letter.key)} cannot start until the store is back"))
        return True
    if placement.starting >= MAX_STARTING and letter.reply_to is not None:
        letter.fail(CapacityExceeded(f"{MAX_STARTING} objects are starting on the node already"))
        return True
    blueprint.starting += 1
    cell = new_cell(objects, blueprint, letter.key, stay)
    cell.starting = True
    if blueprint.subscriptions and not letter.args["new"]:
        cell.catching_up = []
    objects.spawn(_activate, occupy(cell, letter.args.get("chain", "")), letter)
    return True


async def open_entry(objects: Objects, blueprint: Blueprint) -> SpotCell:
    key = f"{SPOT}{blueprint.mesh[:64]}-entry-{uuid.uuid4()}"
    cell = SpotCell(objects, blueprint, key, uuid.uuid4().hex)
    turn = occupy(cell)
    await objects.claims.take(cell, None, None)
    await construct(cell)
    objects.entries[blueprint.mesh] = cell
    outer = current_origin.set(turn)
    try:
        await initialize(cell)
    finally:
        current_origin.reset(outer)
    cell.live = True
    turn.end()
    return cell


@contextlib.contextmanager
def time_to_start(cell: Cell) -> Iterator[None]:
    """Cut off a constructor or callback that hangs, since it holds the object's id."""
    with trio.move_on_after(START_SECONDS):
        yield
        return
    message = f"{label(cell.key)} did not start within {START_SECONDS:g} s"
    log.error("%s", message)
    raise DeadlineExceeded(message, may_have_run=True)


def read_image(cell: Cell, image: bytes) -> tuple[dict[str, Any], Any]:
    """The header and the state in ``image``, or ``DataLost`` if this code cannot take them."""
    header, text = split_image(cell.key, image)
    if not _is_sound(header, text):
        raise DataLost(f"what is stored for {label(cell.key)} is damaged")
    if not text:
        return header, None
    if cell.blueprint.state is None:
        raise DataLost(f"{label(cell.key)} has state, but its class no longer declares any")
    state, cell.strays = cell.blueprint.state.read(cell.key, header["version"], text)
    return header, state


def _is_sound(header: dict[str, Any], text: bytes) -> bool:
    try:
        for fields in header.get("timers", {}).values():
            if stored_mark(fields).period is None or fields["at"] is not None:
                math.isfinite(fields["at"])
            if not isinstance(fields["method"], str) or "at" not in fields:
                return False
        frozenset(header.get("stopped", ()))
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return type(header.get("version")) is int if text else "version" not in header


async def construct(cell: Any, state: Any = None) -> None:
    blueprint = cell.blueprint
    context = SpotContext(cell) if isinstance(cell, SpotCell) else ActorContext(cell)
    cell.scope = cell.objects.container.new_scope()
    if isinstance(cell, SpotCell) and blueprint.timers:
        cell.clock().start_declared()
    try:
        attributes: dict[str, Any] = {"context": context}
        if blueprint.state is not None:
            attributes["state"] = blueprint.state.new() if state is None else state
        cell.instance = await presets.build(
            blueprint.factory.cls, blueprint.constructor, cell.scope, attributes
        )
    except Exception as error:
        raise failure_of(error, log, name_of(blueprint.factory.cls)) from None
    if state is not None:
        cell.instance.state = state  # Stored state wins over what a constructor starts with.
    elif blueprint.state is None and hasattr(cell.instance, "state"):
        name = name_of(blueprint.factory.cls)
        blueprint.hint(f"{name}.state will be lost at a deploy: annotate it in the class body")


async def initialize(cell: Cell, header: dict[str, Any] | None = None) -> None:
    """Restore what ``header`` holds, then run ``on_initialize``."""
    if header:
        cell.adopt(header)
    kept: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if isinstance(cell, SpotCell):
        cell.start_idling()
        if header and cell.timers is not None:
            kept = cell.timers.kept()
    with kept:
        await callbacks.run(cell, "on_initialize")


@attrs.frozen
class _Found:
    """What the store had of an object as it was claimed."""

    image: bytes | None = None
    header: dict[str, Any] = attrs.Factory(dict)
    state: Any = None
    expires: float | None = None

    @property
    def ttl(self) -> float | None:
        return self.expires and max(0.001, self.expires - wall_time())


async def _activate(turn: Turn, trigger: Letter) -> None:
    cell = turn.cell
    objects = cell.objects
    current_origin.set(turn)
    turn.has_caller = trigger.reply_to is not None
    began = objects.alarms.now()
    found = reply = None
    try:
        found = await _claim(cell, trigger)
        if found is None:
            cell.enqueue(trigger, first=True)
            retirement.retire(cell)
            objects.meters.activated(cell, "conflict", began)
            return
        if found.image is not None:
            cell.image = found.image
        if isinstance(cell, SpotCell) and cell.catching_up is not None:
            await objects.multicast.skip_earlier(cell)
        await objects.fence.wait_open()
        with time_to_start(cell):
            await construct(cell, found.state)
            if found.image is None:
                reply = await _create(turn, trigger)
            else:
                await _resume(cell, found)
        await turn.commit()
    except FrameworkError as error:
        objects.meters.activated(cell, error.kind.name, began)
        retry = isinstance(error, DataLost) and not cell.owned and _pass_over(cell, trigger)
        found = found or _Found()
        await retirement.abandon(cell, found.image and (cell.saved or found.image), found.ttl)
        if not retry:
            trigger.fail(error)
        return
    finally:
        cell.blueprint.starting -= 1
    objects.meters.activated(cell, "ready", began)
    cell.starting, cell.live = False, True
    if not cell.durable:
        cell.image = b""
    if isinstance(cell, ActorCell):
        if cell.had_session or cell.durable:
            cell.start_grace(found.ttl)
        membership.attach(cell, objects.entries[cell.blueprint.mesh])
    elif isinstance(cell, SpotCell):
        objects.pools.update(cell)
    if reply is not None and trigger.verb == CREATE:
        trigger.reply(orders.describe(cell, created=True, content=reply[0].decode()), reply[1])
    else:
        cell.enqueue(trigger, first=True)
    turn.end()


def _pass_over(cell: Cell, trigger: Letter) -> bool:
    """Leave stored state that this code cannot read to another node, which may be newer."""
    refused = [*trigger.args.get("refused", ()), cell.home.node]
    if len(refused) >= _MAX_READERS:
        return False
    try:
        cell.objects.placement.choose(cell.key, cell.blueprint.type, cell.blueprint.mesh, refused)
    except FrameworkError:
        return False
    trigger.args = {**trigger.args, "refused": refused}
    cell.enqueue(trigger, first=True)
    return True


async def _claim(cell: Cell, trigger: Letter) -> _Found | None:
    """Try to become the owner. Stored state that will not load stops it before any write."""
    claims = cell.objects.claims
    blueprint = cell.blueprint
    record = image = None
    found = _Found()
    if not trigger.args["new"]:
        record, image = await claims.read_with_image(cell.key)
    if record is not None and record.stored:
        if record.type != blueprint.type:
            return None
        if trigger.activate not in (None, record.type):
            raise TypeMismatch(f"{label(cell.key)} is of type {record.type!r}")
        if image is None:
            raise DataLost(f"the stored state of {label(cell.key)} is missing")
        found = _Found(image.value, *read_image(cell, image.value), record.expires)
        cell.generation = record.generation
    elif trigger.activate != blueprint.type:
        return None
    elif (blueprint.kind == INSTANCE) != (trigger.verb in (SEND, REQUEST)):
        raise TypeMismatch(
            f"only an Instance Spot type is started by activate=, and only by that: "
            f"{blueprint.type!r} is of kind {blueprint.kind!r}"
        )
    won = await claims.take(cell, record, image)
    cell.objects.meters.claimed(cell, takeover=bool(record and record.host), won=won)
    return found if won else None


async def _create(turn: Turn, trigger: Letter) -> tuple[bytes, bytes]:
    cell = turn.cell
    if isinstance(cell, SpotCell):
        cell.pool = trigger.args.get("pool")
        trigger.args = {**trigger.args, "founder": True}
        reply = await callbacks.ask(cell, "on_create", trigger)
        await initialize(cell)
    else:
        await initialize(cell)
        entry = cell.objects.entries[cell.blueprint.mesh]
        reply = await callbacks.ask(entry, "on_create_actor", trigger, cell)
    cell.enrol()  # Only now, so that a creation that fails halfway has stored nothing.
    return reply


async def _resume(cell: Cell, found: _Found) -> None:
    if cell.durable:
        cell.saved = found.image
    await initialize(cell, found.header)
    cell.enrol()
