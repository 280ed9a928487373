"""The manual's tables give each setting the default that the code has."""

import inspect
import re

import pytest

import zlink_trio as zl
from tests.support.pages import prose
from tests.support.processes import ROOT
from zlink_trio.connector.settings import Settings
from zlink_trio.http.limits import Limits
from zlink_trio.http_client import HttpClient
from zlink_trio.objects.blueprints import Factory

UNITS = {"KiB": 2**10, "MiB": 2**20}
SOURCES = {
    "connectors.md": [Settings],
    "hosting.md": [zl.WorkerOptions],
    "http-client.md": [HttpClient],
    "http.md": [Limits],
    "mesh.md messaging.md": [zl.MessagingOptions],
    "spots.md state.md": [
        Factory,
        zl.MeshBuilder.add_spot_factory,
        zl.MeshBuilder.add_actor_factory,
    ],
    "stores.md": [zl.Options.add_location_store],
    "streams.md": [zl.Options.add_stream_node],
}


def figures(row):
    found = re.findall(r"(\d[\d,]*(?:\.\d+)?) ?(KiB|MiB)?", row)
    return [float(number.replace(",", "")) * UNITS.get(unit, 1) for number, unit in found]


@pytest.mark.parametrize("pages", SOURCES)
def test_each_default_is_in_a_table(pages):
    text = "".join(prose(ROOT / "docs" / page) for page in pages.split())
    defaults = {
        name: parameter.default
        for source in SOURCES[pages]
        for name, parameter in inspect.signature(source).parameters.items()
        if type(parameter.default) in (int, float) and name != "max_threads"  # By the cores.
    }
    assert defaults
    for name, default in defaults.items():
        rows = re.findall(rf"^\|.*\b{name}=?`.*", text, re.MULTILINE)
        assert any(default in figures(row) for row in rows), f"{name} is {default}"
