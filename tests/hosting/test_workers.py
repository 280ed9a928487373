import contextvars
import threading

import pytest
import trio
import trio.testing

import zlink_trio as zl
from tests.support.hosts import make_app, until


def app_with(**settings):
    def configure(options):
        for name, value in settings.items():
            setattr(options.worker(), name, value)

    return make_app(configure)


def thread_count():
    return sum(thread.name == "zlink worker" for thread in threading.enumerate())


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


async def test_a_job_has_the_callers_context_and_can_call_back():
    name = contextvars.ContextVar("name")

    def job(suffix):
        trio.from_thread.run(trio.lowlevel.checkpoint)
        return name.get() + suffix

    async with app_with().running() as app:
        workers = app.get(zl.Workers)
        name.set("ada")
        assert await workers.run(job, "!") == "ada!"
        with pytest.raises(ZeroDivisionError):
            await workers.run(lambda: 1 / 0)
        with pytest.raises(TypeError, match="is async"):
            await workers.run(trio.sleep, 0)
    with pytest.raises(zl.ShuttingDown):
        await workers.run(job, "")


async def test_the_pool_is_bounded_and_refuses_at_once(gate):
    started = []

    def job():
        started.append(threading.get_ident())
        gate.wait()

    async with app_with(max_threads=2, max_queue_length=3).running() as app:
        workers = app.get(zl.Workers)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(workers.run, job)
            await until(lambda: len(started) == 2)
            with pytest.raises(zl.CapacityExceeded) as raised:
                await workers.run(job)
            gate.set()
    assert raised.value.is_retriable
    assert (len(started), len(set(started))) == (5, 2)


async def test_a_timed_out_job_keeps_its_thread_and_a_queued_one_never_starts(gate):
    ran = []
    async with app_with(max_threads=1).running() as app, trio.open_nursery() as nursery:
        workers = app.get(zl.Workers)
        nursery.start_soon(workers.run, lambda: (ran.append("first"), gate.wait()))
        await until(lambda: ran)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            with pytest.raises(zl.DeadlineExceeded):
                await workers.run(ran.append, "late", timeout=0.01)
            gate.set()
            await workers.run(ran.append, "last")
    assert ran == ["first", "last"]


async def test_idle_threads_end_down_to_the_minimum_and_lose_no_job():
    await until(lambda: thread_count() == 0)
    async with app_with(min_threads=1, idle_timeout=0.001).running() as app:
        workers = app.get(zl.Workers)
        together = threading.Barrier(4)
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(workers.run, together.wait)
        await until(lambda: thread_count() == 1)
        for number in range(100):
            await trio.sleep(0.001)
            assert await workers.run(str, number) == str(number)
    await until(lambda: thread_count() == 0)
