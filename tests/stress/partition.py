"""Cuts three nodes off from each other and from Redis, under durable load, and checks the wallets.

Each node and Redis has a network namespace, joined by a bridge in one more, where the clients run.
Nothing is added to the machine's own network. A cut sends one direction's packets to a hardware
address that nobody has, so they vanish without an error.
"""

import argparse
import contextlib
import itertools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from tests.stress.load import Load, verdict
from tests.stress.nodes import Certificate, Node
from tests.support.processes import Process

ADDRESSES = {"a": "10.77.0.11", "b": "10.77.0.12", "c": "10.77.0.13", "redis": "10.77.0.14"}
CLIENTS = "10.77.0.1"
NOBODY = "02:00:00:00:00:01"
LEASE = 6
CUT_SECONDS = 2 * LEASE
RECOVERY_SECONDS = 40


def apart(one, *others):
    return [pair for other in others for pair in ((one, other), (other, one))]


# The directions that are cut, and the node that must still reach every wallet meanwhile.
SCENARIOS = {
    "alone": (apart("a", "b", "c", "redis"), "b"),
    "no-redis": (apart("b", "redis"), "c"),
    "no-peers": (apart("c", "a", "b"), None),
    "one-pair": (apart("a", "b"), "c"),
    "unheard": ([("b", "a"), ("b", "c")], None),
    "deaf-to-redis": ([("redis", "c")], "a"),
    "redis-gone": (apart("redis", "a", "b", "c"), None),
}


def ip(namespace, command):
    subprocess.run(["ip", "-netns", namespace, *command.split()], check=True)


@contextlib.contextmanager
def namespaces(hub):
    with contextlib.ExitStack() as made:
        for name in (hub, *(f"{hub}-{member}" for member in ADDRESSES)):
            subprocess.run(["ip", "netns", "add", name], check=True)
            made.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            ip(name, "link set lo up")
        ip(hub, "link add switch up type bridge")
        ip(hub, f"address add {CLIENTS}/24 dev switch")
        for member, address in ADDRESSES.items():
            inside = f"{hub}-{member}"
            ip(hub, f"link add to-{member} type veth peer name wire netns {inside}")
            ip(hub, f"link set to-{member} master switch up")
            ip(inside, f"address add {address}/24 dev wire")
            ip(inside, "link set wire up")
        yield


class Trial:
    def __init__(self, hub, nodes):
        self.hub = hub
        self.nodes = nodes
        self.load = Load(list(nodes.values()))
        self.faults = self.load.faults

    async def run(self, redis, names):
        await redis.wait_for_output("Ready to accept connections")
        for node in self.nodes.values():
            await node.start()
        async with trio.open_nursery() as nursery:
            load = self.load
            for visit in [load.deposit] * 12 + [load.browse] * 2 + [load.play] * 6:
                nursery.start_soon(load.repeat, visit)
            for name in names:
                await self.suffer(name, *SCENARIOS[name])
            load.running = False
        await load.audit()
        for name, node in self.nodes.items():
            if code := await node.process.stop():
                self.faults.append(f"{name} exited {code}:\n{node.process.output[-1500:]}")
            self.faults += node.faults()
        print(dict(sorted(load.counts.items())))

    async def suffer(self, name, cuts, witness):
        self.load.open_wallets()  # After a cut, the survivors hold all the old ones.
        await trio.sleep(2)
        before = self.load.counts.copy()
        for source, target in cuts:
            ip(
                f"{self.hub}-{source}",
                f"neigh replace {ADDRESSES[target]} lladdr {NOBODY} dev wire",
            )
        await trio.sleep(CUT_SECONDS)
        if witness and not await self.reaches_all([self.nodes[witness]]):
            self.faults.append(f"{name}: {witness} could not reach every wallet")
        during = self.load.counts - before
        if not (during["refused"] or during["unsure"]):
            self.faults.append(f"{name}: the cut had no effect")
        for source, target in cuts:
            ip(f"{self.hub}-{source}", f"neigh delete {ADDRESSES[target]} dev wire")
        healed = trio.current_time()
        if not await self.reaches_all(self.nodes.values(), peers=2):
            self.faults.append(f"{name}: the cluster did not recover")
        print(
            f"{name}: {during['deposits']} deposits, {during['refused']} refused, "
            f"{during['unsure']} unsure; whole after {trio.current_time() - healed:.1f} s",
            flush=True,
        )

    async def reaches_all(self, nodes, peers=0):
        with trio.move_on_after(RECOVERY_SECONDS):
            for node in nodes:
                while (await node.vitals())["peers"] < peers:
                    await trio.sleep(0.5)
            for node, wallet in itertools.product(nodes, self.load.accounts):
                await self.load.balance(node, wallet)
            return True
        return False


def run_inside(hub, names, logs):
    def inside(member):
        return ["ip", "netns", "exec", f"{hub}-{member}"]

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (logs := logs or scratch).mkdir(exist_ok=True)
        command = ["redis-server", "--protected-mode", "no", "--appendonly", "yes", "--save", ""]
        redis = Process([*inside("redis"), *command], logs / "redis.log", scratch, None)
        stack.callback(redis.reap)
        shared = [Certificate(scratch, *ADDRESSES.values()), "--lease", LEASE]
        shared += ["--store", f"redis://{ADDRESSES['redis']}"]
        env = {"MESH_SECRET": secrets.token_hex(32)}
        nodes = {
            name: Node(logs, ADDRESSES[name], 8000, *shared, prefix=inside(name), env=env)
            for name in "abc"
        }
        for node in nodes.values():
            stack.callback(node.reap)
        trial = Trial(hub, nodes)
        trio.run(trial.run, redis, names)
    return verdict(trial.faults)


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    cli.add_argument("--logs", type=Path, help="keep the nodes' logs in this folder")
    cli.add_argument("--inside", help=argparse.SUPPRESS)
    args = cli.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.inside:
        return run_inside(args.inside, args.only, args.logs)
    if os.geteuid():
        cli.error("making network namespaces needs root")
    hub = f"zlink-{os.getpid()}"
    command = ["ip", "netns", "exec", hub, sys.executable, "-m", __spec__.name, "--inside", hub]
    with namespaces(hub):
        clients = subprocess.Popen([*command, *sys.argv[1:]], start_new_session=True)
        try:
            return clients.wait()
        finally:
            clients.terminate()
            clients.wait()


if __name__ == "__main__":
    raise SystemExit(main())
