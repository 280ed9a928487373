"""Fanout: lossy, filtered by topic, and never slowed by a subscriber."""

import pytest

import zlink_trio as zl
from tests.mesh.kit import Desk, Note, Proxy, note, store, tune
from tests.support.hosts import until


def publisher(**listen):
    return lambda options: options.add_fanout_channel("news").enable_publisher(**listen)


def subscriber(*sources, handlers=(note,), also_publishes=False, **more):
    def configure(options):
        endpoints = [s.endpoint if isinstance(s, Proxy) else status(s).endpoint for s in sources]
        channel = options.add_fanout_channel("news").enable_subscriber(*endpoints, **more)
        for handler in handlers:
            channel.add_handler(handler)
        if also_publishes:
            channel.enable_publisher()

    return configure


def status(node):
    return node.get(zl.FanoutRuntime).status("news")


async def publish(node, *events, **options):
    for event in events:
        await node.get(zl.FanoutClient).publish("news", event, **options)


async def has_subscribers(node, count):
    await until(lambda: status(node).subscribers == count)


async def test_a_late_subscriber_gets_no_replay_and_a_stuck_one_delays_nobody(start):
    source = await start("p", publisher())
    await publish(source, Note(-1))
    prompt = await start("prompt", subscriber(source))
    stuck = await start("stuck", subscriber(source), tune(credit_messages=10))
    prompt.desk.release.set()
    await has_subscribers(source, 2)
    await publish(source, *(Note(number, hold=True) for number in range(100)))
    await until(lambda: prompt.desk.started == list(range(100)))
    await until(lambda: stuck.desk.started == list(range(10)))
    assert status(source).dropped == 90

    late = await start("late", subscriber(source))
    await has_subscribers(source, 3)
    stuck.desk.release.set()
    while 100 not in stuck.desk.started:
        dropped = status(source).dropped
        await publish(source, Note(100))
        await until(lambda: 100 in stuck.desk.started or status(source).dropped > dropped)  # noqa: B023
    assert (status(stuck).missed, status(prompt).missed) == (status(source).dropped, 0)
    assert set(await until(lambda: late.desk.started)) == {100}


async def test_topics_filter_and_metadata_travels(start):
    source = await start("p", publisher())
    picky = await start("picky", subscriber(source, topics=["eu", "us.*"]))
    everything = await start("all", subscriber(source))
    await has_subscribers(source, 2)
    await publish(source, Note(0))
    for number, topic in enumerate(["eu", "europe", "us", "us.west"], 1):
        await publish(source, Note(number), topic=topic, metadata={"by": topic})
    await until(lambda: everything.desk.started == [0, 1, 2, 3, 4] and 4 in picky.desk.started)
    assert [(c.topic, dict(c.metadata)) for c in picky.desk.contexts] == [
        ("eu", {"by": "eu"}),
        ("us.west", {"by": "us.west"}),
    ]
    first = everything.desk.contexts[0]
    assert (first.topic, first.kind, first.channel) == ("Note", zl.DispatchKind.PUBLISH, "news")
    with pytest.raises(ValueError, match="topic"):
        await publish(source, Note(), topic="")
    with pytest.raises(zl.NotConfigured, match="enable_publisher"):
        await publish(picky, Note())


async def test_each_handler_of_an_event_runs_on_its_own(start, caplog):
    async def broken(event: Note, desk: Desk) -> None:
        if event.number == 1:
            await desk.release.wait()
        raise RuntimeError("broken")

    node = await start("n", subscriber(handlers=[broken, note], also_publishes=True))
    await publish(node, Note(1), Note(2))
    await until(lambda: node.desk.started == [1, 2] and "broken" in caplog.text)


async def test_subscribers_discover_every_publisher_their_own_included(start, sqlite_url):
    both = await start("both", subscriber(also_publishes=True), store(sqlite_url))
    other = await start("other", publisher(), store(sqlite_url))
    await has_subscribers(other, 1)
    await publish(both, Note(1))
    await publish(other, Note(2))
    await until(lambda: sorted(both.desk.started) == [1, 2])
    await other.app.stop()
    await until(lambda: not status(both).publishers)


async def test_cutting_one_publisher_leaves_the_other_and_replays_nothing(start, nursery):
    quick = tune(probe_interval=0.05, peer_timeout=0.4)
    cut, kept = await start("cut", publisher(), quick), await start("kept", publisher(), quick)
    proxy = await nursery.start(Proxy(status(cut).endpoint).run)
    listener = await start("s", subscriber(proxy, kept), quick)

    def ready():
        return [one.endpoint for one in status(listener).publishers if one.state == "ready"]

    await until(lambda: len(ready()) == 2)
    proxy.mute_down = True
    await publish(cut, Note(1))
    await until(lambda: ready() == [status(kept).endpoint])
    assert status(listener).state is zl.TopologyState.DEGRADED
    proxy.mute_down = False
    await until(lambda: len(ready()) == 2 and status(cut).subscribers)
    await publish(cut, Note(2))
    await until(lambda: listener.desk.started == [2])


async def test_a_subscriber_needs_the_publishers_secret(start):
    source = await start("p", publisher(secret="one"))
    insider = await start("in", subscriber(source, secret="one"))
    outsider = await start("out", subscriber(source, secret="two"))
    await until(lambda: "secret=" in status(outsider).publishers[0].reason)
    await has_subscribers(source, 1)
    await publish(source, Note(1))
    await until(lambda: insider.desk.started)
    assert not outsider.desk.started
