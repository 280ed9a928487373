"""What every location store must do."""

import contextlib
import random

import pytest
import trio

import zlink_trio as zl
from zlink_trio import ABSENT, Put, Record

AWKWARD = [
    "*",
    "a:b",
    "{tag}",
    "100%",
    "a_b",
    "a b",
    "a\0b",
    "\0",
    "방",
    "😀",
    "\uffff",
    "[",
    "(",
    "-",
]


@pytest.fixture(params=["memory", "sqlite", "redis"])
def unopened(request):
    if request.param == "memory":
        return zl.MemoryStore()
    return zl.store_from_url(request.getfixturevalue(f"{request.param}_url"))


@pytest.fixture
async def store(unopened):
    async with unopened.open():
        yield unopened


async def keys(store, prefix="", **page):
    return [record.key for record in await store.scan(prefix, **page)]


async def gather(*calls):
    results = [None] * len(calls)

    async def run(at, call):
        results[at] = await call

    async with trio.open_nursery() as nursery:
        for at, call in enumerate(calls):
            nursery.start_soon(run, at, call)
    return results


async def wait_until_gone(store, key):
    with trio.fail_after(20):
        while await store.read([key]) != [None]:
            await trio.sleep(0.01)


async def test_reads_give_records_in_the_order_asked(store):
    version = await store.commit({}, [Put("a", b"1"), Put("empty", b"")])
    a = Record("a", b"1", version)
    assert await store.read(["empty", "no", "a", "a"]) == [
        Record("empty", b"", version),
        None,
        a,
        a,
    ]
    assert await store.read([]) == []


async def test_a_batch_applies_whole_or_not_at_all(store):
    first = await store.commit({"a": ABSENT}, [Put("a", b"1"), Put("b", b"1")])
    for wrong in ({"a": ABSENT}, {"a": first, "b": first + 1}, {"a": first, "c": first}):
        assert await store.commit(wrong, [Put("a", b"2"), Put("c", b"2")], ["b"]) is None
    assert await store.scan("") == [Record("a", b"1", first), Record("b", b"1", first)]
    second = await store.commit({"a": first, "c": ABSENT}, [Put("c", b"2")], ["b", "missing"])
    assert await store.scan("") == [Record("a", b"1", first), Record("c", b"2", second)]


async def test_a_batch_without_puts_still_says_that_it_held(store):
    assert await store.commit({"a": ABSENT})
    assert await store.commit({}, deletes=["a"])


async def test_a_key_never_has_one_version_twice(store):
    versions = set()
    for _ in range(10):
        versions.add(await store.commit({"a": ABSENT}, [Put("a", b"same")]))
        await store.commit({}, deletes=["a"])
    assert len(versions - {None, ABSENT}) == 10


async def test_any_text_is_a_key_and_a_literal_prefix(store):
    stored = sorted((f"k/{text}{tail}" for text in AWKWARD for tail in ("", "x")), key=str.encode)
    await store.commit({}, [Put(key, key.encode()) for key in [*stored, "k", "k0", "K/a"]])
    assert [record.value.decode() for record in await store.read(stored)] == stored
    assert await keys(store, "k/") == stored
    for text in AWKWARD:
        assert await keys(store, f"k/{text}") == [f"k/{text}", f"k/{text}x"]
    for at, key in enumerate(stored):
        assert await keys(store, "k/", after=key, limit=2) == stored[at + 1 : at + 3]


async def test_a_record_vanishes_after_its_ttl_unless_rewritten(store):
    await store.commit({}, [Put("kept", b"", 0.05), Put("longer", b"", 0.05)])
    await store.commit({}, [Put("kept", b""), Put("longer", b"", 600)])
    version = await store.commit({}, [Put(f"brief{n}", b"", 0.05) for n in range(100)])
    await wait_until_gone(store, "brief99")
    assert await keys(store, limit=2) == ["kept", "longer"]
    assert await store.commit({"brief0": version}, [Put("brief0", b"")]) is None
    assert await store.commit({"brief0": ABSENT}, [Put("brief0", b"")])
    assert await keys(store) == ["brief0", "kept", "longer"]


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf")])
def test_a_ttl_must_be_positive_and_finite(ttl):
    with pytest.raises(ValueError, match="ttl"):
        Put("a", b"", ttl)


async def test_one_of_many_racing_claims_wins(store):
    claims = [store.commit({"a": ABSENT}, [Put("a", b"%d" % n)]) for n in range(50)]
    won = [(n, version) for n, version in enumerate(await gather(*claims)) if version]
    [(winner, version)] = won
    assert await store.read(["a"]) == [Record("a", b"%d" % winner, version)]


async def test_a_read_sees_one_moment(store):
    async def write():
        for n in range(30):
            await store.commit({}, [Put("a", b"%d" % n), Put("b", b"%d" % n)])

    async def read():
        for _ in range(30):
            a, b = await store.read(["a", "b"])
            assert (a and a.value) == (b and b.value)

    await gather(write(), read(), read())


async def test_large_values_and_batches(store):
    huge = random.Random(1).randbytes(17 << 20)
    puts = [Put(f"many/{n:05}", b"%05d" % n * 600) for n in range(5000)]
    version = await store.commit({put.key: ABSENT for put in puts}, [Put("huge", huge), *puts])
    expected = [Record(put.key, put.value, version) for put in puts]
    [big], listed, found = await gather(
        store.read(["huge"]),
        store.scan("many/", limit=6000),
        store.read([put.key for put in puts]),
    )
    assert (big.value == huge, listed == expected, found == expected) == (True, True, True)
    await store.commit({}, deletes=[put.key for put in puts[10:-10]])
    assert await store.scan("many/") == expected[:10] + expected[-10:]


async def test_calls_behind_large_reads_run_once(store):
    await store.commit({}, [Put("large", bytes(3 << 20))])
    calls = [(store.read(["large"]), store.commit({n: ABSENT}, [Put(n, b"")])) for n in "abcdef"]
    assert all(await gather(*(call for pair in calls for call in pair)))


async def test_cancelled_callers_do_not_disturb_the_rest(store):
    async def impatient(n):
        with trio.move_on_after(n / 20000):
            await store.commit({}, [Put(f"maybe/{n}", b"")])

    async def patient(n):
        await trio.sleep(n / 20000)
        return await store.commit({}, [Put(f"sure/{n}", b"")])

    await gather(*map(impatient, range(40)), *map(patient, range(40)))
    assert len(await keys(store, "sure/")) == 40


async def test_it_stays_open_until_the_last_host_has_left(unopened):
    async def first_host(task_status):
        async with unopened.open():
            task_status.started()
            await leave.wait()

    leave = trio.Event()
    async with trio.open_nursery() as nursery:
        await nursery.start(first_host)
        async with unopened.open():
            leave.set()
            while nursery.child_tasks:
                await trio.sleep(0.01)
            assert await unopened.commit({}, [Put("a", b"")])


async def test_an_error_leaves_the_open_block_as_it_is(unopened):
    with pytest.raises(KeyError):
        async with unopened.open():
            raise KeyError


@pytest.mark.parametrize("seed", range(2))
async def test_random_calls_match_a_dictionary(store, seed):
    rng = random.Random(seed)
    universe = [a + b for a in ("a", "a/", "é") for b in ("", *AWKWARD[:8])]
    model, seen = {}, set()
    for step in range(300):
        chosen = rng.sample(universe, rng.randint(0, 4))
        assert await store.read(chosen) == [model.get(key) for key in chosen]

        expect = {key: model[key].version if key in model else ABSENT for key in chosen}
        if stale := bool(chosen) and rng.random() < 0.25:
            expect[chosen[-1]] = rng.choice(sorted({ABSENT, 2**52, *seen} - {expect[chosen[-1]]}))
        puts = [
            Put(key, rng.randbytes(rng.randint(0, 20)), rng.choice([None, 600]))
            for key in rng.choices(universe, k=rng.randint(0, 4))
        ]
        deletes = rng.choices(universe, k=rng.randint(0, 2))
        version = await store.commit(expect, puts, deletes)
        assert (version is None) == stale, step
        if not stale:
            if puts:
                assert version not in seen
                seen.add(version)
            model |= {put.key: Record(put.key, put.value, version) for put in puts}
            for key in deletes:
                with contextlib.suppress(KeyError):
                    del model[key]

        prefix, after = rng.choice(["", *universe[::4]]), rng.choice(["", "", *universe])
        limit = rng.randint(0, 12)
        listed = sorted((k for k in model if k.startswith(prefix) and k > after), key=str.encode)
        page = await store.scan(prefix, after=after, limit=limit)
        assert page == [model[key] for key in listed[:limit]], step
