"""Follows the tutorial as a reader would: saves each block, and types each command."""

import re
import shlex
import shutil
import sys

import pytest

from tests.support.pages import TUTORIAL, fenced_blocks
from tests.support.processes import free_port

PYTHON = {"python": [sys.executable], "pytest": [sys.executable, "-m", "pytest"]}


@pytest.mark.skipif(not shutil.which("curl"), reason="the tutorial needs curl")
async def test_the_tutorial_does_what_it_says(processes, tmp_path):
    ports = {port: str(free_port()) for port in ("8080", "8081", "8082")}
    jobs = {}

    async def type_in(line, shown):
        program, *words = shlex.split(re.sub("|".join(ports), lambda port: ports[port[0]], line))
        if program == "kill":
            for job in words:
                assert await jobs.pop(job).stop() == 0
            return
        command = PYTHON.get(program) or [program, "--silent", "--noproxy", "*"]
        if words[-1] == "&":
            jobs[f"%{len(jobs) + 1}"] = node = processes.start(*command, *words[:-1])
            await node.wait_for_http(f"http://127.0.0.1:{words[-2]}/docs")
        else:
            process = processes.start(*command, *words)
            assert await process.wait() == 0
            assert not shown or process.output.strip() == shown.strip()

    for language, _, text in fenced_blocks(TUTORIAL):
        if language == "python":
            # A later definition in the same file replaces an earlier one.
            with (tmp_path / text.split()[1]).open("a") as file:
                file.write(text)
        else:
            for line, shown in re.findall(r"^\$ (.*)\n([^$]*)", text, re.MULTILINE):
                await type_in(line, shown)
    assert (tmp_path / "game.db").exists()
    assert jobs == {}
