"""Real processes for tests. The ``processes`` fixture reaps all that it started.

port = free_port()
node = processes.example("counter.py", "--http", port)
await node.wait_for_http(f"http://127.0.0.1:{port}/ready")
assert await node.stop() == 0
"""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from signal import SIGKILL, SIGTERM

import httpx
import pytest
import trio

from tests.support.hosts import free_port

__all__ = ["EXAMPLES", "ROOT", "Process", "Processes", "free_port"]

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"
PATIENCE = 60


class Process:
    """A child in a process group of its own. Its stdout and stderr are merged in ``output``."""

    def __init__(self, command, log, cwd, env):
        self._log = log
        paths = [str(ROOT / "src"), str(ROOT)]
        with log.open("wb") as sink:
            self._child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                env=os.environ
                | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
                | {"PYTHONDONTWRITEBYTECODE": ""}  # Compiling again doubles each start.
                | (env or {}),
                start_new_session=True,
            )
        self.pid = self._child.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        return self._child.poll()

    def signal(self, number=SIGTERM):
        self._child.send_signal(number)

    async def wait(self, timeout=PATIENCE):
        """Wait for the process to end, and give its exit code."""

        async def ended():
            return self.returncode is not None

        await self._until(ended, "its exit", timeout)
        return self.returncode

    async def stop(self, number=SIGTERM, timeout=PATIENCE):
        self.signal(number)
        return await self.wait(timeout)

    async def kill(self):
        return await self.stop(SIGKILL)

    async def wait_for_output(self, pattern, timeout=PATIENCE):
        """Wait for a regular expression to match the output, and give the match."""

        async def printed():
            return re.search(pattern, self.output, re.MULTILINE)

        return await self._until(printed, f"the output {pattern!r}", timeout)

    async def wait_for_port(self, port, timeout=PATIENCE):
        async def accepts():
            with contextlib.suppress(OSError):
                await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
                return True

        await self._until(accepts, f"port {port}", timeout)

    async def wait_for_http(self, url, timeout=PATIENCE):
        """Wait for a plain HTTP ``url`` to answer 200."""
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:

            async def answers():
                with contextlib.suppress(httpx.TransportError):
                    return (await client.get(url)).status_code == 200

            await self._until(answers, url, timeout)

    async def _until(self, check, what, timeout):
        with trio.move_on_after(timeout):
            while True:
                ended = self.returncode is not None
                if value := await check():
                    return value
                if ended:
                    pytest.fail(f"exit code {self.returncode} before {what}:\n{self.output}")
                await trio.sleep(0.02)
        pytest.fail(f"waited {timeout} s for {what}:\n{self.output}")

    def reap(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, SIGKILL)
        self._child.wait()


class Processes:
    """Starts processes in ``folder``. Use it directly for a fixture wider than one test."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, *command, cwd=None, env=None):
        log = self._folder / f"process-{len(self._started)}.log"
        self._started.append(Process(command, log, cwd or self._folder, env))
        return self._started[-1]

    def python(self, *arguments, **options):
        return self.start(sys.executable, *arguments, **options)

    def example(self, name, *arguments, **options):
        return self.python(EXAMPLES / name, *arguments, **options)

    def script(self, source, *arguments, **options):
        path = self._folder / f"script_{len(self._started)}.py"
        path.write_text(textwrap.dedent(source))
        return self.python(path, *arguments, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._started:
            process.reap()
            print(f"--- process {process.pid} ---\n{process.output[-8000:]}")


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
