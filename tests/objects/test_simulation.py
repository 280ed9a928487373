from math import inf

import pytest

import zlink_trio as zl
from tests.objects.simulation import simulate
from tests.objects.simulation.stage import Violation
from zlink_trio.objects.claims import Claims
from zlink_trio.objects.fence import Fence
from zlink_trio.objects.routes import Route

SEEDS = range(6)


@pytest.mark.parametrize("seed", SEEDS)
def test_deploys_lose_repeat_and_reorder_nothing(seed):
    assert simulate(seed, faults=False) > 100


@pytest.mark.parametrize("seed", SEEDS)
def test_faults_leave_one_owner_and_every_durable_write(seed):
    assert simulate(seed, faults=True) > 50


def run_until_caught(faults):
    for seed in range(80):
        simulate(seed, faults=faults)


def test_it_catches_writes_that_skip_the_ownership_token(monkeypatch):
    save = Claims.save

    async def unfenced_save(self, images):
        puts = [zl.Put(f"state/{cell.key}", image) for cell, image in images.items()]
        if all(cell.image_version for cell in images):
            await self._store.commit({}, puts)
            return None
        return await save(self, images)

    monkeypatch.setattr(Claims, "save", unfenced_save)
    with pytest.raises(Violation, match=r"write is lost|before its commit|not run|half a turn"):
        run_until_caught(faults=True)


def test_it_catches_an_owner_that_ignores_its_lease(monkeypatch):
    always = property(lambda self: inf, lambda self, value: None)
    monkeypatch.setattr(Fence, "open_until", always, raising=False)
    with pytest.raises(Violation, match="an old owner ran again"):
        run_until_caught(faults=True)


def test_it_catches_a_sender_that_switches_routes_too_soon(monkeypatch):
    monkeypatch.setattr(Route, "went_stale", lambda self: self.point(None))
    with pytest.raises(Violation, match="reordered"):
        run_until_caught(faults=False)
