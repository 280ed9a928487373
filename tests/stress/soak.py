"""Mixed load on three nodes over Redis. Memory, tasks, descriptors and keys must level off.

The first node runs throughout, and is the one whose growth is judged. The other two take turns to
restart, every third time by being killed.
"""

import argparse
import contextlib
import itertools
import secrets
import signal
import statistics
import tempfile
from pathlib import Path

import trio

from tests.stress.load import Load, verdict
from tests.stress.nodes import Certificate, Node, block_of_ports
from tests.support.stores import RedisServer

SAMPLES = 40
RESTART_EVERY = 20
LEASE = 5
SETTLING = 42 * LEASE  # A killed node's records are swept within 40 leases.
# By how much the last quarter's median may exceed the third's: a share of it, plus a constant.
GROWTH = {
    "KiB": (0.03, 1024),
    "objects": (0.03, 1000),
    "tasks": (0.1, 20),
    "threads": (0, 4),
    "descriptors": (0.1, 10),
    "keys": (0.2, 30),
}
# By how much an idle node may differ from a new one. Up to 32 tasks wait for the next turns, and
# a few for the next channel messages.
LEFT_OVER = {"tasks": 40, "descriptors": 2, "keys": 0}


class Soak:
    def __init__(self, nodes, redis):
        self.nodes = nodes
        self.redis = redis
        self.load = Load(nodes)
        self.faults = self.load.faults
        self.series = []

    async def run(self, seconds):
        for node in self.nodes:
            await node.start()
        await self.load.audit()  # It makes the wallets, whose keys stay.
        await trio.sleep(2)
        fresh = await self.measure()
        print("second", *(f"{name:>11}" for name in GROWTH), f"{'answers':>11}")
        self.show("new", fresh)
        async with trio.open_nursery() as nursery:
            load = self.load
            for visit in [load.deposit] * 3 + [load.browse] * 5 + [load.play] * 24:
                nursery.start_soon(load.repeat, visit)
            nursery.start_soon(self.restart_nodes)
            began = trio.current_time()
            for number in range(1, SAMPLES + 1):
                await trio.sleep_until(began + seconds * number / SAMPLES)
                self.series.append(await self.measure())
                self.show(round(trio.current_time() - began), self.series[-1])
            load.running = False
        await load.audit()
        self.judge_growth()
        await self.judge_leftovers(fresh)
        for node in self.nodes:
            await self.stop(node)
            self.faults += node.faults()
        print(dict(sorted(load.counts.items())))
        kinds = ("deposits", "moves", "/echo", "/thread", "/relay", "/pages")
        self.faults += [f"no {kind} succeeded" for kind in kinds if not load.counts[kind]]

    async def restart_nodes(self):
        for number, node in enumerate(itertools.cycle(self.nodes[1:]), 1):
            await trio.sleep(RESTART_EVERY)
            if not self.load.running:
                return
            await (self.stop(node) if number % 3 else node.process.kill())
            self.load.counts["stops" if number % 3 else "kills"] += 1
            await node.start()

    async def stop(self, node):
        if code := await node.process.stop():
            self.faults.append(f"a graceful stop exited {code}:\n{node.process.output[-1500:]}")

    async def measure(self):
        return await self.nodes[0].vitals() | {"keys": len(self.keys())}

    def keys(self):
        """All but the mark that each killed node leaves, provided that it is set to expire."""
        return sorted(
            key
            for key in self.redis.command("KEYS", "*")
            if ":evicted/" not in key or self.redis.command("PTTL", key) == "-1"
        )

    def show(self, when, sample):
        values = [*(sample[name] for name in GROWTH), self.load.counts.total()]
        print(f"{when:>6}", *(f"{value:>11}" for value in values), flush=True)

    def judge_growth(self):
        quarter = SAMPLES // 4
        for name, (share, constant) in GROWTH.items():
            values = [sample[name] for sample in self.series]
            earlier = statistics.median(values[-2 * quarter : -quarter])
            later = statistics.median(values[-quarter:])
            print(f"{name}: {earlier:g} in the third quarter, {later:g} in the last")
            if later > earlier * (1 + share) + constant:
                self.faults.append(f"{name} did not level off")

    async def judge_leftovers(self, fresh):
        deadline = trio.current_time() + SETTLING
        while True:
            idle = await self.measure()
            over = [name for name, slack in LEFT_OVER.items() if idle[name] > fresh[name] + slack]
            if not over or trio.current_time() > deadline:
                break
            await trio.sleep(3)
        self.show("idle", idle)
        self.faults += [f"{name}: {idle[name]} when idle, {fresh[name]} when new" for name in over]
        if "keys" in over:
            print(self.keys())


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--seconds", type=float, default=600)
    cli.add_argument("--logs", type=Path, help="keep the nodes' logs in this folder")
    args = cli.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (logs := args.logs or scratch).mkdir(exist_ok=True)
        redis = stack.enter_context(RedisServer(scratch))
        shared = (Certificate(scratch, "127.0.0.1"), "--store", redis.url, "--lease", LEASE)
        env = {"MESH_SECRET": secrets.token_hex(32)}
        nodes = [Node(logs, "127.0.0.1", block_of_ports(), *shared, env=env) for _ in range(3)]
        for node in nodes:
            stack.callback(node.reap)
        soak = Soak(nodes, redis)
        trio.run(soak.run, args.seconds)
    raise SystemExit(verdict(soak.faults))


if __name__ == "__main__":
    main()
