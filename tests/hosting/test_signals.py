"""``trio.run(app.run)`` as a real process: signals, exit codes and what it prints."""

import re
import signal
import socket

import pytest
import trio

SCRIPT = """
    import logging, sys, time, trio
    import zlink_trio as zl

    class Work:
        def __init__(self, log: logging.Logger):
            self.log = log

        async def step(self, name):
            self.log.info("in %s", name)
            if name in sys.argv:
                await trio.sleep_forever()
            if f"blocking {name}" in sys.argv:
                time.sleep(600)

        async def run(self, task_status):
            try:
                await self.step("start")
                task_status.started()
                await trio.sleep_forever()
            finally:
                self.log.info("closed")

        async def drain(self):
            await self.step("drain")

    app = zl.App()
    app.add_hosted_service(Work)

    @app.add_zlink_framework
    async def configure(options):
        if "wrong" in sys.argv:
            options.shutdown_timeout = 0
        if "listen" in sys.argv:
            options.http().listen(f"http://127.0.0.1:{sys.argv[-1]}")
        if "configure" in sys.argv:
            print("in configure")
            await trio.sleep_forever()

    raise SystemExit(trio.run(app.run))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_drains_and_exits_0(processes, number):
    host = processes.script(SCRIPT)
    await host.wait_for_output("state=serving")
    assert await host.stop(number) == 0
    steps = re.findall(r"^\S+Z INFO __main__\.Work: (.*)", host.output, re.MULTILINE)
    assert steps == ["in start", "in drain", "closed"]


async def test_a_second_signal_forces_and_exits_1(processes):
    host = processes.script(SCRIPT, "drain")
    await host.wait_for_output("state=serving")
    host.signal(signal.SIGINT)
    await host.wait_for_output("in drain")
    assert await host.stop(signal.SIGINT) == 1
    assert "closed" in host.output
    assert "reason=interrupted" in host.output
    assert "Traceback" not in host.output


@pytest.mark.parametrize("step", ["configure", "start"])
async def test_a_signal_ends_a_start_that_hangs(processes, step):
    host = processes.script(SCRIPT, step)
    await host.wait_for_output(f"in {step}")
    assert await host.stop() == 0
    assert "in drain" not in host.output
    assert "Traceback" not in host.output


async def test_a_failed_start_gives_one_short_error(processes):
    host = processes.script(SCRIPT, "wrong")
    assert await host.wait() == 1
    lines = host.output.splitlines()
    assert lines[-1].endswith("options.shutdown_timeout must be a number above 0, not 0")
    assert host.output.count("Traceback") == 1
    assert len(lines) < 15


async def test_a_port_in_use_gives_one_short_error(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        host = processes.script(SCRIPT, "listen", taken.getsockname()[1])
        assert await host.wait() == 1
    assert "closed" in host.output
    assert host.output.count("Address already in use") == host.output.count("Traceback") == 1
    assert len(host.output.splitlines()) < 15


async def test_further_signals_end_a_process_whose_loop_is_stuck(processes):
    process = processes.script(SCRIPT, "blocking start")
    await process.wait_for_output("in start")
    with trio.fail_after(30):
        while process.returncode is None:
            process.signal(signal.SIGINT)
            await trio.sleep(0.1)
    assert process.returncode == 1
    assert "the forced stop is stuck" in process.output
