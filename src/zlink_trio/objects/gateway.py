"""The gateway's side of a binding: relays a session's packets, and hands it the pushes."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from zlink_trio.contracts import (
    AlreadyExists,
    FrameworkError,
    InvalidOperation,
    NotConfigured,
    NotFound,
)
from zlink_trio.mesh.waiter import ReplyTo, call_deadline
from zlink_trio.objects.edge import Client, Deliver, Push, Relayed, Unbound
from zlink_trio.objects.letters import BIND, CHECK, CLIENT_REQUEST, CLIENT_SEND, UNBIND, Letter
from zlink_trio.objects.links import Link, Op
from zlink_trio.objects.records import ACTOR, key_of
from zlink_trio.objects.refs import ActorRef

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects


class SessionBinding:
    """``owner`` is the node that the actor was last known to be on."""

    __slots__ = ("_args", "_gateway", "actor_id", "client", "home", "id", "key", "owner")

    def __init__(self, gateway: SessionGateway, client: Client, actor_id: str, home: Link) -> None:
        self._gateway = gateway
        self.client = client
        self.actor_id = actor_id
        self.key = key_of(ACTOR, actor_id)
        self.home = home
        self.id = secrets.randbits(62)  # Unique across gateways, so that it alone names a session.
        self.owner = ""
        self._args = {"binding": self.id}

    def relay(
        self,
        name: str,
        content_type: str,
        payload: bytes,
        metadata: Mapping[str, str] | None,
        is_request: bool,
        done: Relayed,
    ) -> None:
        objects = self.home.objects
        args: dict[str, Any] = self._args
        if metadata:
            args = {**args, "metadata": dict(metadata)}
        if objects.telemetry.tracing:
            args = {**args, **objects.meters.carrier("actor", name)}
        verb, deadline = CLIENT_SEND, inf
        if is_request:
            verb, deadline = CLIENT_REQUEST, objects.alarms.now() + self.home.timeout
        letter = Letter(verb, self.key, name, content_type, payload, None, args, done, deadline)
        objects.router.route(self.key).send(letter)

    def close(self) -> None:
        if self._gateway.forget(self):
            self.home.objects.router.route(self.key).send(Letter(UNBIND, self.key, args=self._args))

    def check(self) -> None:
        """Ask whether the actor still has this session, wherever it is now."""
        objects = self.home.objects
        deadline = objects.alarms.now() + self.home.timeout
        letter = Letter(CHECK, self.key, args=self._args, reply_to=self, deadline=deadline)
        objects.router.route(self.key).send(letter)

    def reply(self, head: bytes, body: bytes) -> None:
        self.owner = head.decode()

    def fail(self, error: FrameworkError) -> None:
        if self._gateway.has(self):
            if error.may_have_run and not isinstance(error, NotFound):
                self.check()  # The node that was asked has gone too.
            else:
                self.close()
                self.client.unbound(self.actor_id, Unbound.LOST, "")


class SessionGateway:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._bindings: dict[int, SessionBinding] = {}
        self._by_client: dict[tuple[Client, str], SessionBinding] = {}
        self.deliver: Deliver = lambda push, clients: None
        objects.links.receivers[Op.PUSH] = self._push
        objects.links.receivers[Op.UNBOUND] = self._unbound
        objects.links.receivers[Op.REBOUND] = self._rebound
        objects.links.on_loss.append(self.owner_lost)

    async def bind(self, client: Client, actor: ActorRef, *, replace: bool) -> SessionBinding:
        objects = self._objects
        home = objects.links.local.get(actor.mesh)
        if home is None:
            raise NotConfigured(f"this host is not in the mesh {actor.mesh!r} of that actor")
        if (bound := self._by_client.get((client, actor.id))) is not None:
            return bound
        binding = self._by_client[client, actor.id] = SessionBinding(self, client, actor.id, home)
        self._bindings[binding.id] = binding  # Pushes may come before the answer.
        args = {
            "binding": binding.id,
            "gateway": home.node,
            "generation": actor.generation,
            "max_payload": client.max_payload,
            "replace": replace,
        }
        deadline = call_deadline(objects.alarms.now(), home.timeout)
        try:
            head, _ = await objects.router.ask(
                Letter(BIND, binding.key, args=args, deadline=deadline)
            )
        except (AlreadyExists, InvalidOperation):
            self.forget(binding)  # Refused: an UNBIND would start the actor's grace period.
            raise
        except BaseException:
            binding.close()
            raise
        binding.owner = binding.owner or head.decode()
        if objects.links.find(actor.mesh, binding.owner) is None:
            binding.check()
        return binding

    def has(self, binding: SessionBinding) -> bool:
        return binding.id in self._bindings

    def forget(self, binding: SessionBinding) -> bool:
        """Gives whether the binding was still in force."""
        if self._bindings.pop(binding.id, None) is None:
            return False
        del self._by_client[binding.client, binding.actor_id]
        return True

    def _push(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        name, content_type, latest, compress, trace, ids = args
        clients = [binding.client for binding in map(self._bindings.get, ids) if binding]
        self.deliver(Push(name, content_type, body, latest, compress, trace), clients)

    def _unbound(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        binding_id, reason, text = args
        if (binding := self._bindings.get(binding_id)) and self.forget(binding):
            binding.client.unbound(binding.actor_id, Unbound(reason), text)

    def _rebound(self, link: Link, args: Any, body: bytes, reply_to: ReplyTo) -> None:
        for binding in map(self._bindings.get, args):
            if binding:
                binding.owner = link.node

    def owner_lost(self, link: Link) -> None:
        for binding in list(self._bindings.values()):
            if binding.owner == link.node:
                binding.check()
