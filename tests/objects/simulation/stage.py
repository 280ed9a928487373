"""The simulated cluster, and the deploys and faults that befall it."""

import contextlib
import random

import trio

import zlink_trio as zl
from tests.deploys.rig import Door
from tests.objects.simulation import world
from zlink_trio.testing import Fault

LEASE = 3.0


class Violation(AssertionError):
    pass


def require(holds, rule):
    if not holds:
        raise Violation(rule)


class Stage:
    """With ``faults``, only durable promises hold. Without, nothing at all may fail or be lost."""

    def __init__(self, seed, faults):
        self.random = random.Random(seed)
        self.faults = faults
        self.durable_rooms = self.random.random() < 0.5
        self.witness = world.Witness()
        self.hosts = []
        self.loading = True

    def base(self, options):
        options.add_location_store(zl.MemoryStore(), lease=LEASE)
        options.services().add_singleton(self.witness)
        return options.add_route_mesh("sim").listen()

    def gateway(self, options):
        self.base(options).channel("news").client()
        options.add_stream_node("edge").listen("tcp://127.0.0.1:0").session(Door)

    def host(self, options):
        mesh = self.base(options).add_entry_spot(world.Lobby)
        mesh.channel("news").server()
        mesh.add_instance_spot_factory("durable", world.Book, durable=True, idle_timeout=0.6)
        mesh.add_instance_spot_factory("plain", world.Book, idle_timeout=0.6)
        rooms = {"durable": self.durable_rooms, "idle_timeout": 1}
        mesh.add_spot_factory("room", world.ListeningRoom, **rooms)
        mesh.add_spot_factory("match", world.Room, max_actors=world.SEATS, **rooms)
        mesh.add_actor_factory("player", world.Player, durable=self.faults or self.durable_rooms)

    async def set_up(self, cluster):
        self.cluster = cluster
        self.gateways = list(cluster.nodes)
        for _ in range(3):
            await self.add_host()

    async def recover(self):
        self.cluster.heal()
        for node in self.cluster.alive:
            node.store.heal()
        await trio.sleep(5 * LEASE)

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

    async def pause(self, *means):
        await trio.sleep(self.random.expovariate(1 / self.random.choice(means)))

    def store_rule(self, failure_rate, slow=0.0):
        def rule(call):
            if self.random.random() < failure_rate:
                fails = self.random.choice(["before", "after", "late"])
                return Fault(fails=fails, after=self.random.choice([0, 0.1, 2 * LEASE]))
            held_up = slow if any(key.startswith("state/") for key in call.keys) else 0
            return Fault(before=self.lag() / 5 + held_up, after=self.lag() / 5)

        return rule

    @contextlib.contextmanager
    def may_fail(self, never_ran=lambda: None):
        try:
            yield
        except zl.FrameworkError as error:
            require(self.faults, f"no call fails at a deploy, but one gave {error!r}")
            if not error.may_have_run:
                never_ran()

    async def disturb(self, nursery):
        actions = [self.replace, self.replace, self.relocate, self.park]
        if self.faults:
            actions += [self.crash, self.isolate, self.isolate, self.split, self.drop, self.flaky]
            actions += [self.outage]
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

    async def replace(self, node, relocate=True):
        if await self.take_out(node):
            async with trio.open_nursery() as nursery:
                if self.faults and self.random.random() < 0.5:
                    nursery.start_soon(self.crash_soon, self.random.choice([node, self.hosts[-1]]))
                result = await node.stop(relocate=relocate)
            require(self.faults or not result.forced, "a deploy stops cleanly")

    async def park(self, node):
        """Parking disconnects clients, so it counts as a fault."""
        await self.replace(node, relocate=not self.faults)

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

    async def outage(self, _):
        nodes = self.cluster.alive
        for node in nodes:
            node.store.cut()
        await self.pause(LEASE)
        for node in nodes:
            node.store.inject(self.store_rule(0))
