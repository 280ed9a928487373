"""Dependency injection and the handler invoker, reached through a mesh channel."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from typing import NewType, TypeVar

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import make_app, until


@attrs.frozen
class Ask(zl.Request[str]):
    text: str = ""


class Notes(list):
    pass


class Pool:
    pass


Replica = NewType("Replica", Pool)


@attrs.define(eq=False)
class Transaction:
    pool: Pool


@dataclasses.dataclass
class Repository:
    transaction: Transaction


class Egg:
    def __init__(self, hen: Hen): ...


class Hen:
    def __init__(self, egg: Egg): ...


def app_with(handler=None, register=lambda services: None):
    def configure(options):
        options.services().add_singleton(Notes)
        register(options.services())
        if handler:
            options.add_route_mesh("m").listen().channel("c").server().add_handler_group("g")
            options.handlers().group("g").add(handler)

    return make_app(configure)


async def ask(app, text=""):
    return await app.get(zl.ChannelClient).request("c", Ask(text))


async def open_pool(notes: Notes) -> AsyncIterator[Pool]:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        await trio.lowlevel.checkpoint()
        notes.append("open")
        yield Pool()
        await trio.lowlevel.checkpoint()
        notes.append("close")
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def begin(pool: Pool, notes: Notes) -> AsyncIterator[Transaction]:
    try:
        yield Transaction(pool)
    except Exception:
        await trio.lowlevel.checkpoint()
        notes.append("rollback")
        raise
    notes.append("commit")


def database(services):
    services.add_singleton(open_pool).add_scoped(begin).add_transient(Repository)


async def test_each_lifetime_lasts_as_long_as_it_says():
    seen = []

    class Handler:
        def __init__(self, first: Repository, *, second: Repository):
            seen.append((self, first, second))

        async def handle(self, request: Ask, transaction: Transaction) -> str:
            assert transaction is seen[-1][1].transaction
            return request.text

    async with app_with(Handler, database).running() as app:
        notes = app.get(Notes)
        assert [await ask(app, "a"), await ask(app, "b")] == ["a", "b"]
    (one, first, second), (other, later, _) = seen
    assert one is not other
    assert first is not second
    assert first.transaction is second.transaction is not later.transaction
    assert first.transaction.pool is later.transaction.pool
    assert notes == ["open", "commit", "commit", "close"]


async def test_a_failure_rolls_back_even_past_a_manager_that_swallows_it(caplog):
    def swallow(transaction: Transaction) -> Iterator[Repository]:
        with contextlib.suppress(Exception):
            yield Repository(transaction)

    async def handler(request: Ask, repository: Repository) -> str:
        raise KeyError("secret")

    def register(services):
        database(services)
        services.replace(Repository, swallow)

    async with app_with(handler, register).running() as app:
        with pytest.raises(zl.InternalFailure) as raised:
            await ask(app)
        assert app.get(Notes) == ["open", "rollback"]
    assert raised.value.may_have_run
    assert "secret" not in str(raised.value)
    assert "secret" in caplog.text


async def test_a_failed_commit_fails_the_call_and_rolls_the_rest_back():
    def flaky(transaction: Transaction) -> Iterator[Repository]:
        yield Repository(transaction)
        raise zl.AlreadyExists("taken")

    async def handler(request: Ask, repository: Repository) -> str:
        return "done"

    def register(services):
        database(services)
        services.replace(Repository, flaky)

    async with app_with(handler, register).running() as app:
        with pytest.raises(zl.AlreadyExists, match="taken"):
            await ask(app)
        assert app.get(Notes) == ["open", "rollback"]


async def test_a_forced_stop_rolls_back_before_the_pool_closes(nursery):
    entered = trio.Event()

    async def handler(request: Ask, transaction: Transaction) -> str:
        entered.set()
        await trio.sleep_forever()

    async def call():
        with pytest.raises(zl.FrameworkError):
            await ask(app)

    async with app_with(handler, database).running() as app:
        notes = app.get(Notes)
        nursery.start_soon(call)
        await entered.wait()
        assert (await app.get(zl.FrameworkRuntime).shutdown(timeout=0.05)).forced
    assert notes == ["open", "rollback", "close"]


async def test_concurrent_first_users_share_one_singleton():
    async with app_with(register=database).running() as app:
        with pytest.raises(zl.InvalidOperation, match="resolve"):
            app.get(Pool)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(app.resolve, Pool)
        assert app.get(Notes) == ["open"]
        assert app.get(Pool) is await app.resolve(Pool)
        with pytest.raises(zl.InvalidOperation, match="scoped"):
            app.get(Repository)
        with pytest.raises(zl.NotConfigured, match="Egg"):
            app.get(Egg)


@pytest.mark.parametrize("passes", range(10))
async def test_cancelling_the_first_user_leaves_nothing_half_open(passes, autojump_clock):
    async def counted(notes: Notes) -> AsyncIterator[Pool]:
        await trio.lowlevel.cancel_shielded_checkpoint()
        notes.append(1)
        try:
            yield Pool()
        finally:
            notes.append(-1)

    async with app_with(register=lambda s: s.add_singleton(counted)).running() as app:
        notes = app.get(Notes)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(app.resolve, Pool)
            for _ in range(passes):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        await app.resolve(Pool)
        assert sum(notes) == 1
    assert (sum(notes), trio.current_time()) == (0, 0)


async def test_a_singletons_failed_task_stops_the_host_with_the_others_still_open(autojump_clock):
    async def crash():
        await trio.sleep(1)
        raise OSError("connection lost")

    async def watched(pool: Pool) -> AsyncIterator[Transaction]:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(crash)
            yield Transaction(pool)

    class User:
        def __init__(self, transaction: Transaction, notes: Notes):
            self.notes = notes

        async def run(self, task_status):
            task_status.started()
            await trio.sleep_forever()

        async def drain(self):
            self.notes.append("drain")

    app = app_with(register=lambda s: s.add_singleton(open_pool).add_singleton(watched))
    app.add_hosted_service(User)
    assert await app.run() == 1
    assert app.get(Notes) == ["open", "drain", "close"]


async def test_a_clean_up_that_hangs_is_cut_off(autojump_clock, caplog):
    async def stuck() -> AsyncIterator[Pool]:
        yield Pool()
        await trio.sleep_forever()

    async with app_with(register=lambda s: s.add_singleton(stuck)).running() as app:
        await app.resolve(Pool)
    assert "stuck was cut off after 5 s" in caplog.text
    assert (await app.stop()).reason == "teardown_failed"


async def test_a_commit_that_is_cut_off_fails_the_call(monkeypatch):
    async def stuck() -> AsyncIterator[Pool]:
        yield Pool()
        await trio.sleep_forever()

    async def handler(request: Ask, pool: Pool) -> str:
        return "saved"

    monkeypatch.setattr("zlink_trio.hosting.scopes.CLEAN_UP_SECONDS", 0.01)
    async with app_with(handler, lambda s: s.add_scoped(stuck)).running() as app:
        with pytest.raises(zl.DeadlineExceeded, match="clean-up") as caught:
            await ask(app)
    assert caught.value.may_have_run


@pytest.mark.parametrize("ends_in_time", [True, False])
async def test_a_transaction_is_not_closed_under_a_thread_that_still_uses_it(ends_in_time):
    began, gate = threading.Event(), threading.Event()

    def query():
        began.set()
        gate.wait(30)

    async def handler(request: Ask, transaction: Transaction, workers: zl.Workers) -> str:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(give_up)
            await workers.run(query)

    async def give_up():
        await until(began.is_set)
        raise zl.Rejected("gave up")

    try:
        async with app_with(handler, database).running() as app:
            with pytest.raises(zl.Rejected):
                await ask(app)
            notes = app.get(Notes)
            assert notes == ["open"]
            if ends_in_time:
                gate.set()
                await until(lambda: "rollback" in notes)
    finally:
        gate.set()
    assert notes == ["open", "rollback", "close"]


@pytest.mark.parametrize("in_child_task", [False, True])
async def test_a_thread_holds_open_the_scope_of_its_own_call_and_no_later_one(in_child_task):
    began, gate = threading.Event(), threading.Event()

    def query():
        began.set()
        gate.wait(30)

    async def handler(request: Ask, transaction: Transaction, workers: zl.Workers) -> str:
        if request.text == "later":
            raise zl.Rejected("no")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(give_up)
            if in_child_task:
                nursery.start_soon(workers.run, query)
            else:
                await workers.run(query)

    async def give_up():
        await until(began.is_set)
        raise zl.Rejected("gave up")

    async with app_with(handler, database).running() as app:
        try:
            for text, rollbacks in ("first", 0), ("later", 1), ("later", 2):
                with pytest.raises(zl.Rejected):
                    await ask(app, text)
                assert app.get(Notes).count("rollback") == rollbacks
        finally:
            gate.set()
        await until(lambda: app.get(Notes).count("rollback") == 3)


async def test_a_generator_is_no_handler():
    async def stream(request: Ask) -> str:
        yield "part"

    with pytest.raises(zl.ConfigurationError, match="stream is a generator"):
        await app_with(stream).run()


@pytest.mark.parametrize(
    ("second", "told"), [(zl.Unavailable, zl.Unavailable), (KeyError, zl.InternalFailure)]
)
async def test_calls_that_fail_side_by_side_keep_their_kind(second, told):
    async def fail(kind):
        raise kind("down")

    async def handler(request: Ask) -> str:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, zl.Unavailable)
            nursery.start_soon(fail, second)

    async with app_with(handler).running() as app:
        with pytest.raises(told):
            await ask(app)


async def test_get_serves_lambdas_instances_and_locks():
    pool = Pool()

    def register(services):
        services.add_singleton(pool).add_singleton(trio.Lock)
        services.add_singleton(Transaction, lambda: Transaction(pool))

    async with app_with(register=register).running() as app:
        assert app.get(Transaction).pool is app.get(Pool) is pool
        assert not app.get(trio.Lock).locked()


async def test_new_types_and_mixins_are_injected():
    class Allocating:
        def __new__(cls, *args, **kwargs):
            return super().__new__(cls)

    class Mixed(Allocating, Transaction):
        pass

    def register(services):
        services.add_singleton(Pool).add_singleton(Replica, Pool).add_singleton(Mixed)

    async with app_with(register=register).running() as app:
        assert app.get(Mixed).pool is app.get(Pool) is not app.get(Replica)


async def test_a_hosted_class_that_is_a_singleton_runs_as_that_instance():
    class Ticker:
        running = False

        async def run(self, task_status):
            self.running = True
            task_status.started()

    app = app_with(register=lambda services: services.add_singleton(Ticker))
    app.add_hosted_service(Ticker)
    async with app.running():
        assert app.get(Ticker).running


async def test_a_plain_function_runs_in_a_worker_with_its_extras():
    def handler(log: logging.Logger, request: Ask, egg: Egg | None, suffix: str = "!") -> str:
        return f"{threading.current_thread().name} {log.name} {egg} {request.text}{suffix}"

    async with app_with(handler).running() as app:
        assert await ask(app, "hi") == f"zlink worker {__name__}.handler None hi!"


async def test_a_decorated_or_callable_handler_is_still_async():
    async def plain(request: Ask) -> str:
        return threading.current_thread().name

    class Callable:
        async def __call__(self, request: Ask) -> str:
            return await plain(request)

    for handler in functools.wraps(plain)(lambda request: plain(request)), Callable():
        async with app_with(handler).running() as app:
            assert await ask(app) == threading.current_thread().name


async def test_a_config_section_is_injected_and_its_mistakes_are_reported():
    @attrs.frozen
    class Limits:
        seats: int

    for seats in "4", "many":
        app = zl.App()
        app.config().load_cli([f"--limits.seats={seats}"]).add_section("limits", Limits)
        refusal = pytest.raises(zl.ConfigurationError, match=r"--limits\.seats")
        with contextlib.nullcontext() if seats == "4" else refusal:
            async with app.running():
                assert app.get(Limits) == Limits(4)
                assert app.get(zl.Config) is app.config()


async def two_messages(request: Ask, pool: Pool) -> str: ...
async def unannotated(request) -> str: ...
async def wrong_reply(request: Ask) -> int: ...
async def unresolved(request: Nowhere) -> str: ...  # noqa: F821
async def absent_role(request: Ask, runtime: zl.FanoutRuntime) -> str: ...


@pytest.mark.parametrize(
    ("handler", "register", "problem"),
    [
        (None, lambda s: s.add_scoped(Transaction), "Transaction: parameter 'pool' needs Pool"),
        (None, lambda s: s.add_scoped(Egg).add_scoped(Hen), "cycle: Egg -> Hen -> Egg"),
        (None, lambda s: s.add_singleton(Notes), "Notes is registered twice"),
        (None, lambda s: s.add_scoped(Iterator), "Iterator is abstract"),
        (None, lambda s: s.add_scoped(Pool()), "can only be a singleton"),
        (None, lambda s: s.add_singleton(lambda: 1), "has no return annotation"),
        (
            None,
            lambda s: s.add_scoped(Pool).add_transient(Transaction).add_singleton(Repository),
            "singleton Repository would keep the scoped service Pool",
        ),
        (two_messages, id, "only one can be the message"),
        (unannotated, id, "'request' needs a type annotation"),
        (wrong_reply, id, r"returns int, but Ask is a Request\[str\]"),
        (unresolved, id, "cannot resolve an annotation"),
        (absent_role, id, "needs FanoutRuntime, which exists only with"),
        (Pool, id, "Pool needs a method handle"),
    ],
)
async def test_a_mistake_stops_the_start_with_one_problem(handler, register, problem):
    with pytest.raises(zl.ConfigurationError, match=problem) as raised:
        await app_with(handler, register).run()
    assert len(raised.value.problems) == 1


async def test_a_singleton_that_fails_to_build_lets_go_of_what_it_opened():
    class Moody:
        def __init__(self, pool: Pool, notes: Notes):
            if notes.count("open") < 3:
                raise OSError("the database is down")

    async def borrow(notes: Notes) -> AsyncIterator[Pool]:
        notes.append("open")
        try:
            yield Pool()
        finally:
            notes.append("close")

    app = app_with(register=lambda services: services.add_transient(borrow).add_singleton(Moody))
    async with app.running():
        for _ in range(2):
            with pytest.raises(OSError, match="down"):
                await app.resolve(Moody)
        await app.resolve(Moody)
        notes = app.get(Notes)
        assert notes == ["open", "close", "open", "close", "open"]
    assert notes[5:] == ["close"]


def lend(notes: Notes) -> Iterator[Pool]:
    notes.append("open")
    try:
        yield Pool()
    finally:
        notes.append("close")


class Broken:
    def __init__(self, pool: Pool):
        raise zl.Unavailable("the database is down")


async def test_a_failed_get_lets_go_of_what_it_opened():
    app = app_with(register=lambda services: services.add_transient(lend).add_singleton(Broken))
    async with app.running():
        with pytest.raises(zl.Unavailable):
            app.get(Broken)
        assert app.get(Notes) == ["open", "close"]


async def test_a_scoped_service_that_fails_to_build_piles_nothing_up_in_its_spot():
    class Room(zl.Spot):
        @zl.handler
        async def ask(self, request: Ask, broken: Broken) -> str: ...

    app = app_with(register=lambda services: services.add_transient(lend).add_scoped(Broken))
    app.add_zlink_framework(lambda o: o.add_route_mesh("m").add_instance_spot_factory("r", Room))
    async with app.running():
        for _ in range(2):
            with pytest.raises(zl.Unavailable, match="down"):
                await app.get(zl.SpotClient).request("one", Ask(), activate="r")
        assert app.get(Notes) == ["open", "close"] * 2


async def test_a_singleton_does_not_keep_the_context_of_the_call_that_built_it():
    caller = contextvars.ContextVar("caller", default="nobody")

    async def open_watched(notes: Notes) -> AsyncIterator[Pool]:
        notes.append(caller.get())
        yield Pool()

    caller.set("the program")
    app = app_with(register=lambda services: services.add_singleton(open_watched))
    async with app.running():
        caller.set("one request")
        await app.resolve(Pool)
        assert app.get(Notes) == ["the program"]


Reply = TypeVar("Reply")


class Query(zl.Request[list[Reply]]):
    pass


class Paged(Query[Reply]):
    pass


@attrs.frozen
class ListAsks(Paged["Ask"]):
    pass


async def test_a_reply_type_is_followed_through_generic_bases():
    async def list_asks(request: ListAsks) -> list[Ask]:
        return [Ask("one")]

    app = app_with(list_asks)
    async with app.running():
        assert await app.get(zl.ChannelClient).request("c", ListAsks()) == [Ask("one")]
