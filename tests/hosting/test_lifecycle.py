"""Start, drain and tear-down of the service tree, on the virtual clock."""

import functools
import sys
import threading

import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import make_app
from zlink_trio.hosting.lifecycle import Lifecycle


class Part:
    """A hosted service that notes each step, and takes as long over it or fails as it is told."""

    def __init__(self, name, steps, *, start=0, drain=0, close=0, fails=None):
        self.name, self.steps, self.fails = name, steps, fails
        self.seconds = {"start": start, "drain": drain, "close": close, "run": 5}

    async def step(self, step):
        await trio.sleep(self.seconds[step])
        if self.fails == step:
            raise OSError(f"{self.name} cannot {step}")
        self.steps.append(f"{step} {self.name}")

    async def run(self, task_status):
        await self.step("start")
        try:
            task_status.started()
            if self.fails == "run":
                await self.step("run")
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await self.step("close")

    async def drain(self):
        await self.step("drain")


def app_of(*configurers, **parts):
    app, steps = make_app(*configurers), []
    for name, settings in parts.items():
        app.add_hosted_service(Part(name, steps, **settings))
    return app, steps


async def test_services_start_in_order_then_drain_and_close_in_reverse(autojump_clock):
    app, steps = app_of(a={"start": 2}, b={"drain": 2, "close": 2})
    async with app.running():
        assert steps == ["start a", "start b"]
        assert app.health().report().readiness is zl.HealthStatus.HEALTHY
    assert steps[2:] == ["drain b", "drain a", "close b", "close a"]
    assert await app.stop() == zl.ShutdownResult()


async def test_a_failed_start_unwinds_and_raises_the_bare_cause(caplog, autojump_clock):
    app, steps = app_of(a={}, b={}, c={"fails": "start"}, d={})
    with pytest.raises(OSError, match="c cannot start"):
        await app.run()
    assert steps == ["start a", "start b", "close b", "close a"]
    assert not caplog.records
    assert (await app.stop()).exit_code == 1


async def test_a_service_that_fails_later_lets_the_others_drain(caplog, autojump_clock):
    app, steps = app_of(a={}, b={"fails": "run"})
    assert await app.run() == 1
    assert steps[2:] == ["close b", "drain a", "close a"]
    assert (await app.stop()).reason is zl.ForceReason.SERVICE_FAILED
    assert "b cannot run" in caplog.text


async def test_a_failed_service_ends_the_embedding_block(autojump_clock):
    app, steps = app_of(a={}, b={"fails": "run"})
    with pytest.raises(OSError, match="b cannot run"):
        async with app.running():
            await trio.sleep_forever()
    assert "drain a" in steps


async def test_an_error_in_the_embedding_block_drains_and_comes_out_bare(autojump_clock):
    app, steps = app_of(a={"drain": 1})
    with pytest.raises(KeyError):
        async with app.running():
            raise KeyError("mine")
    assert steps == ["start a", "drain a", "close a"]


@pytest.mark.parametrize("step", ["drain", "close"])
async def test_a_failed_clean_up_holds_up_no_other(step, autojump_clock):
    app, steps = app_of(a={}, b={"fails": step})
    async with app.running():
        assert (await app.stop()).reason is zl.ForceReason.TEARDOWN_FAILED
    assert {"drain a", "close a"} <= set(steps)


async def test_the_deadline_forces_the_stop_and_names_what_is_stuck(caplog, autojump_clock):
    app, steps = app_of(a={}, b={"drain": 100})
    async with app.running():
        result = await app.stop()
    assert (result.reason, trio.current_time()) == (zl.ForceReason.DEADLINE_EXCEEDED, 25)
    assert steps[2:] == ["drain a", "close b", "close a"]
    assert "still at work: Part" in caplog.text


async def test_a_service_that_will_not_end_holds_up_no_other(caplog, autojump_clock):
    app, steps = app_of(a={}, b={"close": 60})
    async with app.running():
        assert (await app.stop()).forced
    assert steps[-2:] == ["close a", "close b"]
    assert "has not ended" in caplog.text


async def test_readiness_goes_off_before_the_drain_delay(monkeypatch, autojump_clock):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes")
    app, steps = app_of(a={})
    async with app.running():
        app.request_stop()
        await trio.sleep(4.9)
        report = app.health().report()
        assert (report.readiness, report.liveness) == ("unhealthy", "healthy")
        assert steps == ["start a"]
    assert trio.current_time() == 5


MOMENTS = [moment / 2 for moment in range(19)]


def slow_app():
    async def configure(options):
        await trio.sleep(1)

    slow = {"start": 1, "drain": 1, "close": 1}
    return app_of(configure, a=slow, b=slow)


def check_unwound(steps):
    started = [step.split()[1] for step in steps if step.startswith("start")]
    assert [step.split()[1] for step in steps if step.startswith("close")] == started[::-1]


@pytest.mark.parametrize("moment", MOMENTS)
async def test_cancellation_at_any_moment_closes_what_started_in_reverse(moment, autojump_clock):
    app, steps = slow_app()
    with trio.move_on_after(moment):
        async with app.running():
            await trio.sleep(1)
    check_unwound(steps)
    assert trio.current_time() <= moment + 2


@pytest.mark.parametrize("moment", MOMENTS[:8])
async def test_a_stop_at_any_moment_of_the_start_is_clean(moment, nursery, autojump_clock):
    app, steps = slow_app()

    async def stop():
        await trio.sleep(moment)
        app.request_stop()

    nursery.start_soon(stop)
    assert await app.run() == 0
    check_unwound(steps)


@pytest.mark.parametrize("passes", range(40))
async def test_cancellation_on_any_pass_of_the_loop_hangs_nothing(passes, autojump_clock):
    app, steps = app_of(a={}, b={})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(app.run)
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    check_unwound(steps)
    assert trio.current_time() == 0


async def test_concurrent_stops_share_the_first_ones_options(autojump_clock):
    app, steps = app_of(a={"drain": 10})
    results = []

    async def stop(call):
        results.append(await call())

    async with app.running(), trio.open_nursery() as nursery:
        runtime = app.get(zl.FrameworkRuntime)
        nursery.start_soon(stop, functools.partial(runtime.shutdown, timeout=3))
        await trio.sleep(1)
        nursery.start_soon(stop, app.stop)
    assert results == [zl.ShutdownResult(zl.ForceReason.DEADLINE_EXCEEDED)] * 2
    assert steps.count("close a") == 1


async def test_request_stop_works_from_another_thread(nursery, autojump_clock):
    app, _ = app_of(a={})
    await nursery.start(app.run)
    thread = threading.Thread(target=app.request_stop)
    thread.start()
    thread.join()
    await trio.sleep(1)
    assert app.get(zl.FrameworkRuntime).state is zl.HostState.STOPPED


async def test_a_host_never_starts_twice_nor_takes_late_declarations(autojump_clock):
    app, _ = app_of()
    with pytest.raises(zl.InvalidOperation, match="not started"):
        app.get(zl.Workers)
    async with app.running():
        with pytest.raises(zl.InvalidOperation, match="twice"):
            await app.run()
        with pytest.raises(zl.InvalidOperation, match="has started"):
            app.add_hosted_service(Part)
        assert app.get(zl.FrameworkRuntime).status().ready


async def test_a_service_that_never_reports_ready_is_named(caplog, autojump_clock):
    class Forgetful:
        async def run(self, task_status):
            await trio.sleep(60)

    app = zl.App()
    app.add_hosted_service(Forgetful)
    with pytest.raises(zl.InvalidOperation, match=r"Forgetful\.run returned without"):
        await app.run()
    assert "Forgetful has not called task_status.started()" in caplog.text


async def test_every_mistake_is_reported_at_once_before_anything_starts(autojump_clock):
    class NoStatus:
        async def run(self): ...

    class BlockingDrain(Part):
        def __init__(self, missing: threading.Thread): ...
        def drain(self): ...

    def configure(options):
        options.shutdown_timeout = "25"
        options.drain_delay = float("nan")
        options.shutdown_timout = 3
        options.worker().max_threads = 0

    app, steps = app_of(configure, a={})
    app.add_hosted_service(NoStatus())
    app.add_hosted_service(BlockingDrain)
    app.monitoring().add_mesh_source("games").add_socket_source("play")
    app.monitoring().add_location_source(interval=0)
    with pytest.raises(zl.ConfigurationError) as raised:
        await app.run()
    expected = [
        "options.shutdown_timout is no setting; use shutdown_timeout",
        "options.shutdown_timeout must be a number above 0, not '25'",
        "options.drain_delay must be a number of at least 0",
        "options.worker().max_threads must be a whole number above 0",
        "NoStatus needs a method async def run(self, task_status)",
        "BlockingDrain: drain must be async",
        "BlockingDrain: parameter 'missing' needs Thread",
        "no mesh source 'games'",
        "no socket source 'play'",
        "interval must be a number above 0",
        "no location source",
    ]
    assert [text for text in expected if text not in str(raised.value)] == []
    assert len(raised.value.problems) == len(expected)
    assert steps == []


async def test_a_setting_of_the_wrong_type_is_a_problem_not_a_crash(autojump_clock):
    app = make_app(lambda options: setattr(options.worker(), "max_threads", "8"))
    with pytest.raises(zl.ConfigurationError, match="max_threads must be a whole number"):
        await app.run()


async def test_sys_exit_while_configuring_keeps_its_code(autojump_clock):
    with pytest.raises(SystemExit, match="3"):
        await make_app(lambda options: sys.exit(3)).run()


async def test_a_module_runs_its_four_hooks_in_order(autojump_clock):
    seen = []

    class Feature(zl.Module):
        def configure_services(self, services):
            services.add_singleton(dict)
            seen.append(services)

        async def configure_zlink(self, options):
            options.application_version = 7
            seen.append(options)

        def configure_handlers(self, handlers):
            seen.append(handlers)

        def configure_monitoring(self, monitoring):
            seen.append(monitoring)

    app = zl.App()
    advanced = app.advanced()
    app.add_zlink_framework(Feature)
    app.add_module(zl.Module())
    app.add_hosted_service(Part("a", []))
    async with app.running():
        registration = app.get(zl.Registration)
    assert seen == [advanced.services(), advanced.zlink(), advanced.handlers(), app.monitoring()]
    assert (registration.application_version, registration.hosted_services) == (7, ("Part",))
    assert registration.services == {dict: "singleton"}


async def test_health_is_the_worst_of_its_checks(caplog, autojump_clock):
    health = zl.App().health()
    health.add_check("cache", lambda: (zl.HealthStatus.DEGRADED, "cold"))
    health.set("database", zl.HealthStatus.UNHEALTHY, liveness=False)
    report = health.report()
    assert (report.status, report.readiness, report.liveness) == (
        "unhealthy",
        "unhealthy",
        "degraded",
    )
    for broken in (lambda: 1 / 0, lambda: None):
        assert health.add_check("broken", broken).report().liveness == "unhealthy"
    with pytest.raises(TypeError, match="cannot be async"):
        health.add_check("slow", trio.sleep_forever)


@pytest.mark.parametrize("leaving", [SystemExit, KeyboardInterrupt])
async def test_leaving_the_embedding_block_for_good_still_drains(leaving, autojump_clock):
    app, steps = app_of(a={})
    with pytest.raises(leaving):
        async with app.running():
            raise leaving
    assert steps == ["start a", "drain a", "close a"]


async def test_sys_exit_in_a_service_drains_the_others_and_keeps_its_code(autojump_clock):
    class Quitter:
        async def run(self, task_status):
            task_status.started()
            await trio.sleep(1)
            sys.exit(3)

    app, steps = app_of(a={})
    app.add_hosted_service(Quitter)
    with pytest.raises(SystemExit) as caught:
        await app.run()
    assert (caught.value.code, steps) == (3, ["start a", "drain a", "close a"])


@pytest.mark.parametrize("timeout", [-1, float("nan"), "5"])
async def test_a_bad_timeout_is_refused_before_it_can_spoil_the_stop(timeout, autojump_clock):
    app, steps = app_of(a={})
    async with app.running():
        runtime = app.get(zl.FrameworkRuntime)
        for operation in (runtime.shutdown, runtime.relocate):
            with pytest.raises(ValueError, match="timeout must be"):
                await operation(timeout=timeout)
    assert steps == ["start a", "drain a", "close a"]


async def test_a_service_whose_run_has_returned_is_still_drained(autojump_clock):
    class Buffer(Part):
        async def run(self, task_status):
            task_status.started()

    app, steps = app_of()
    app.add_hosted_service(Buffer("a", steps))
    async with app.running():
        await trio.sleep(1)
    assert steps == ["drain a"]


async def test_sys_exit_in_a_drain_holds_up_no_other(autojump_clock):
    class Quitter(Part):
        async def drain(self):
            sys.exit()

    app, steps = app_of(a={})
    app.add_hosted_service(Quitter("b", steps))
    async with app.running():
        assert (await app.stop()).reason is zl.ForceReason.TEARDOWN_FAILED
    assert "drain a" in steps


@pytest.mark.parametrize(
    ("first", "second", "stands"),
    [
        ("deadline_exceeded", "state_not_saved", "state_not_saved"),
        ("teardown_failed", "state_not_saved", "state_not_saved"),
        ("interrupted", "state_not_saved", "interrupted"),
        ("service_failed", "state_not_saved", "service_failed"),
        ("state_not_saved", "deadline_exceeded", "state_not_saved"),
        ("deadline_exceeded", "teardown_failed", "deadline_exceeded"),
    ],
)
def test_the_first_reason_stands_unless_it_hides_a_loss(first, second, stands):
    lifecycle = Lifecycle()
    lifecycle.mark_forced(zl.ForceReason(first))
    lifecycle.mark_forced(zl.ForceReason(second))
    assert lifecycle.result.reason == stands


async def test_a_check_named_like_a_built_in_one_hides_neither(autojump_clock):
    app = make_app(lambda options: None)
    app.health().add_check("runtime", lambda: False)
    async with app.running():
        assert app.health().report().readiness == "unhealthy"
        app.health().set("runtime", zl.HealthStatus.HEALTHY)
        assert app.health().report().readiness == "healthy"
    assert app.health().report().readiness == "unhealthy"
