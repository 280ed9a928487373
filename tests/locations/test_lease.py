"""Leases and descriptors, on the virtual clock."""

import contextlib
import json
import logging

import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import make_app, until
from zlink_trio.locations.lease import lease_key


class Way:
    """One host's way to a store, which the test can break."""

    def __init__(self, store):
        self.store = store
        self.down = self.hung = False
        self.answers_to_lose = self.delay = self.commits = 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def _pass(self):
        if self.hung:
            await trio.sleep_forever()
        if self.down:
            raise zl.Unavailable("the store is down")

    async def read(self, keys):
        await self._pass()
        return await self.store.read(keys)

    async def scan(self, prefix, **page):
        await self._pass()
        return await self.store.scan(prefix, **page)

    async def commit(self, *batch, **named):
        await self._pass()
        self.commits += 1
        version = await self.store.commit(*batch, **named)
        await trio.sleep(self.delay)
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            raise zl.Unavailable("no answer", may_have_run=True)
        return version


class Node:
    def __init__(self, store, member):
        self.way = Way(store)
        self.app = make_app(lambda options: options.add_location_store(self.way))
        self.member = member
        self.listings = []

    @property
    def listed(self):
        return self.listings[-1]

    def saw(self, descriptors):
        self.listings.append([one.member for one in descriptors])


@contextlib.asynccontextmanager
async def running(store, member="a"):
    node = Node(store, member)
    async with node.app.running():
        node.locations = node.app._options._locations
        node.lease = node.locations.lease
        node.locations.publish("mesh", "m", member, {})
        node.locations.watch("mesh", "m", node.saw)
        await until(lambda: node.listings and member in node.listed)
        yield node


@pytest.fixture
def store():
    return zl.MemoryStore()


async def keys(store):
    return [record.key for record in await store.scan("")]


async def test_the_lease_is_renewed_every_third_and_released_at_the_end(store, autojump_clock):
    async with running(store) as node:
        assert node.lease.key == lease_key(node.app._host.id)
        before = node.way.commits
        for _ in range(100):
            await trio.sleep(1)
            assert 5 <= node.lease.held_until - trio.current_time() <= 10
        assert (node.lease.term, node.way.commits - before) == (1, pytest.approx(20, abs=1))
    assert await keys(store) == ["meta"]
    assert not node.lease.held


async def test_the_lease_is_timed_from_when_its_renewal_was_sent(store, autojump_clock):
    async with running(store) as node:
        left = []
        node.lease.watch(lambda: left.append(node.lease.held_until - trio.current_time()))
        node.way.delay = 1.5
        await until(lambda: left)
        assert left == [pytest.approx(8.5)]


async def test_a_renewal_whose_answer_was_lost_is_no_gap(store, autojump_clock):
    async with running(store) as node:
        node.way.answers_to_lose = 3
        await trio.sleep(9)
        assert (node.way.answers_to_lose, node.lease.term, node.lease.held) == (0, 1, True)


async def test_a_lease_taken_anew_is_a_new_term_even_if_that_answer_was_lost(store, autojump_clock):
    async with running(store) as node:
        await store.commit({}, deletes=[node.lease.key])
        node.way.answers_to_lose = 2
        await trio.sleep(3)
        assert (node.way.answers_to_lose, node.lease.term, node.lease.held) == (0, 2, True)


async def test_an_older_copy_of_the_lease_is_a_new_term(store, autojump_clock):
    async with running(store) as node:
        [old] = await store.read([node.lease.key])
        await trio.sleep(6)
        await store.commit({}, [zl.Put(old.key, old.value, 15)])
        await trio.sleep(6)
        assert (node.lease.term, node.lease.held) == (2, True)


@pytest.mark.parametrize(("outage", "term"), [(12, 1), (40, 2)])
async def test_an_outage_degrades_health_and_ends_promptly(
    store, autojump_clock, outage, term, caplog
):
    caplog.set_level(logging.INFO, "zlink.runtime.location")
    async with running(store) as node:
        feed = node.app._host.telemetry.feeds["location", "store"]
        caplog.clear()
        node.way.down = True
        node.locations.publish("mesh", "m", "late", {})
        await trio.sleep(outage)
        report, status = node.app.health().report(), feed.snapshot()
        assert (report.readiness, report.liveness) == ("degraded", "healthy")
        assert (status.reachable, status.lease_held) == (False, False)
        assert (status.error, node.listed) == ("the store is down", ["a"])

        node.way.down = False
        await trio.sleep(0.6)
        assert (node.lease.held, node.lease.term, node.listed) == (True, term, ["a", "late"])
        assert node.app.health().report().status == "healthy"
    value = node.app.metrics().value
    assert value("zlink.location.owner_lease.renew.failures") == pytest.approx(outage * 4, abs=2)
    assert value("zlink.location.store.errors", operation="read") > 0
    assert "the store is down" in caplog.messages[0]
    assert "state=ready" in caplog.messages[-1]
    assert len(caplog.messages) <= 4


async def test_a_dead_host_stops_owning_before_its_records_vanish(store, autojump_clock):
    async with running(store, "a") as a, running(store, "b") as b:
        await until(lambda: a.listed == ["a", "b"])
        b.way.hung = True
        await trio.sleep_until(b.lease.held_until + 4.99)
        assert [one.member for one in await a.locations.live("mesh", "m")] == ["a", "b"]
        await trio.sleep(0.02)
        assert not [key for key in await keys(store) if b.app._host.id in key]
        await trio.sleep(1)
        assert a.listed == ["a"]


async def test_tear_down_does_not_wait_for_a_hung_store(store, autojump_clock, caplog):
    async with running(store) as node:
        node.way.hung = True
        began = trio.current_time()
    assert trio.current_time() - began == pytest.approx(2)
    assert "could not release the lease" in caplog.text


async def test_descriptors_are_replaced_withdrawn_and_kept_apart(store, autojump_clock):
    async with running(store) as node:
        seen = []
        node.locations.watch("mesh", "m/a", lambda found: seen.append([d.data for d in found]))
        for weight in (1, 1, 2):
            node.locations.publish("mesh", "m/a", "x/y", {"weight": weight})
            await trio.sleep(0.01)
        node.locations.withdraw("mesh", "m/a", "x/y")
        await trio.sleep(0.01)
        assert [found for found in seen[:-1] if found] == [[{"weight": 1}], [{"weight": 2}]]
        assert (seen[-1], node.listed) == ([], ["a"])
        with pytest.raises(zl.CapacityExceeded, match="1 MiB"):
            node.locations.publish("mesh", "m", "big", {"text": "x" * (1 << 20)})


async def test_two_hosts_with_one_id_are_both_listed(store, autojump_clock):
    async with running(store, "a") as first, running(store, "a"):
        await until(lambda: first.listed == ["a", "a"])


async def test_a_failing_watcher_or_unreadable_descriptor_hides_nothing(
    store, autojump_clock, caplog
):
    async with running(store) as node:
        await store.commit({}, [zl.Put("descriptor/mesh/m/junk", b"\xff")])
        node.locations.watch("mesh", "m", lambda found: 1 / 0)
        node.lease.watch(lambda: 1 / 0)
        node.locations.publish("mesh", "m", "b", {})
        await until(lambda: node.listed == ["a", "b"])
    assert "ZeroDivisionError" in caplog.text


async def test_after_a_wipe_the_identity_returns_and_no_peer_goes_missing(store, autojump_clock):
    async with running(store, "a") as a, running(store, "b") as b:
        await until(lambda: a.listed == ["a", "b"])
        identity, told = a.locations.store_id, len(a.listings)
        b.way.down = True
        await store.commit({}, deletes=await keys(store))
        await trio.sleep(4)
        b.way.down = False
        await trio.sleep(30)
        assert a.locations.store_id == b.locations.store_id == identity
        assert (a.lease.term, b.lease.term, len(a.listings)) == (2, 2, told)


async def test_a_host_that_died_in_an_outage_is_dropped_in_the_end(store, autojump_clock):
    async with running(store, "a") as a, running(store, "b") as b:
        await until(lambda: a.listed == ["a", "b"])
        a.way.down = b.way.down = True
        await trio.sleep(30)
        a.way.down = False
        await trio.sleep(10)
        assert a.listed == ["a"]


async def test_a_host_that_starts_on_a_wiped_store_sets_the_identity(store, autojump_clock):
    async with running(store, "a") as a:
        old = a.locations.store_id
        a.way.down = True
        await store.commit({}, deletes=await keys(store))
        async with running(store, "b") as b:
            a.way.down = False
            await until(lambda: a.lease.term == 2)
            assert a.locations.store_id == b.locations.store_id != old


@pytest.mark.parametrize(
    ("meta", "complaint"),
    [(json.dumps({"format": 2}), "format 2.*upgrade"), ("[]", "did not write")],
)
async def test_a_newer_or_foreign_store_is_refused_untouched(
    store, autojump_clock, meta, complaint
):
    await store.commit({}, [zl.Put("meta", meta.encode())])
    before, node = await store.scan(""), Node(store, "a")
    with pytest.raises(zl.ConfigurationError, match=complaint):
        await node.app.run()
    assert (await store.scan(""), node.way.commits) == (before, 0)


async def test_a_store_upgraded_under_a_running_host_ends_its_lease(store, autojump_clock, caplog):
    async with running(store) as node:
        await store.commit({}, [zl.Put("meta", b'{"format": 2, "id": "x"}')])
        await trio.sleep(16)
        assert (node.lease.held, await keys(store)) == (False, ["meta"])
    assert "upgrade zlink-trio" in caplog.text


async def test_every_mistake_in_the_settings_is_reported():
    def configure(options):
        options.add_location_store("postgres://db", lease=0, poll_interval="1")
        options.add_location_store(zl.MemoryStore())

    with pytest.raises(zl.ConfigurationError) as caught:
        await make_app(configure).run()
    for expected in ("sqlite:///file", "lease must", "poll_interval must", "one store"):
        assert expected in str(caught.value)


async def test_the_memory_store_is_durable_only_when_trusted(store):
    assert "ends with its process" in await store.durability_problem()
    assert await zl.MemoryStore(trust_persistence=True).durability_problem() is None
    app = make_app(lambda options: options.add_location_store(store, trust_persistence=True))
    async with app.running():
        assert await app._options._locations.store.durability_problem() is None


async def test_a_start_stopped_at_any_point_leaves_no_lease(store, autojump_clock):
    for passes in range(60):
        app = make_app(lambda options: options.add_location_store(store))
        with trio.fail_after(1):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(app.run)
                for _ in range(passes):
                    await trio.lowlevel.checkpoint()
                app.request_stop()
        assert await keys(store) in ([], ["meta"])
