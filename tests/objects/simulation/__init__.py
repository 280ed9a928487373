"""A cluster under seeded load and faults on the virtual clock, and the rules it must keep.

A seed replays exactly. Run more with ``python -m tests.objects.simulation FIRST COUNT``.
"""

import contextlib
import random
import uuid
from unittest import mock

import trio
import trio.testing

import zlink_trio as zl
from tests.objects.simulation.loads import PLAYERS, Appends, all_loads
from tests.objects.simulation.stage import Stage, require
from zlink_trio.testing import cluster

LOAD_SECONDS = 20
_EPOCH = 1_800_000_000


def simulate(seed, *, faults):
    """Run one seed. Gives how many writes were acknowledged, or raises ``Violation``."""
    clock = trio.testing.MockClock(autojump_threshold=0)
    with _replayable(seed):
        return trio.run(_run, Stage(seed, faults), clock=clock)


@contextlib.contextmanager
def _replayable(seed):
    chance = random.Random(seed)
    replacements = {
        # trio shuffles each batch of tasks; pytest-trio uses this switch for Hypothesis.
        "trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING": True,
        "trio._core._run._r": random.Random(seed),
        "uuid.uuid4": lambda: uuid.UUID(int=chance.getrandbits(128), version=4),
        "random.uniform": chance.uniform,
        "time.time": lambda: _EPOCH,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


async def _run(stage):
    loads = all_loads(stage)
    async with cluster(stage.gateway, nodes=2) as nodes:
        await stage.set_up(nodes)
        for name in PLAYERS:
            await nodes.get(zl.ActorManager).get_or_create("player", name)
        async with trio.open_nursery() as nursery:
            for load in loads:
                nursery.start_soon(load.run)
            nursery.start_soon(stage.disturb, nursery)
            await trio.sleep(LOAD_SECONDS)
            stage.loading = False
        await stage.recover()
        require(not stage.witness.revived, f"an old owner ran again: {stage.witness.revived}")
        for load in loads:
            await load.check()
        await _check_nothing_is_left(stage, loads)
    return sum(len(load.acknowledged) for load in loads if isinstance(load, Appends))


async def _check_nothing_is_left(stage, loads):
    """A crashed node's records stay until they are swept, so with faults only state counts."""
    spots, actors = map(stage.cluster.get, (zl.SpotManager, zl.ActorManager))
    for name in dict.fromkeys([*(load.name for load in loads), *stage.witness.rooms]):
        await (actors if name in PLAYERS else spots).delete(name)
    for node in stage.hosts:
        require(not (await node.stop()).forced, "a healthy node stops cleanly")
    for prefix in ("state/",) if stage.faults else ("state/", "object/", "owner/"):
        left = [record.key for record in await stage.cluster.store.scan(prefix)]
        require(not left, f"the store still has {left}")
