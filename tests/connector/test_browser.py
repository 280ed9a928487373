"""The browser connector in Chromium. The tests themselves are in checks.js."""

import json
import re

import pytest
import trio

from tests.connector.scripted import SCRIPTS, start_scripted
from tests.support.browser import in_browser, require_chromium
from tests.support.hosts import free_port
from tests.support.processes import ROOT

CHECKS = re.findall(r"^export async function (\w+)", SCRIPTS["/checks.js"].read_text(), re.M)
RUN_ALL = """async (given) => {
  const outcomes = {};
  for (const [name, check] of Object.entries(await import("/checks.js"))) {
    const stuck = new Promise((resolve) => setTimeout(resolve, 30000, "it never finished"));
    outcomes[name] = await Promise.race([check(given).then(() => "ok", (e) => e.stack), stuck]);
  }
  return outcomes;
}"""


@pytest.fixture(scope="module")
def outcomes():
    require_chromium()
    given = {
        "vectors": json.loads((ROOT / "tests/wire/stream-vectors.json").read_bytes()),
        "deadPort": free_port(),
    }

    async def run():
        async with trio.open_nursery() as nursery:
            url = (await start_scripted(nursery)).url.replace("ws", "http", 1)
            try:
                return await in_browser(lambda browser: browser.open(url).evaluate(RUN_ALL, given))
            finally:
                nursery.cancel_scope.cancel()

    return trio.run(run)


@pytest.mark.parametrize("check", CHECKS)
def test_in_chromium(outcomes, check):
    assert outcomes[check] == "ok"
