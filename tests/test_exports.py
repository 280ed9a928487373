"""The public names, and what importing them loads."""

import collections
import importlib

import pytest

import zlink_trio as zl

PACKAGES = [importlib.import_module(f"zlink_trio.{name}") for name in zl._PACKAGES]

# The names that applications are promised.
PROMISED = """
    App Options Module Registration ConfigurationError FrameworkError Request packet Int64
    NotFound AlreadyExists TypeMismatch NotConfigured Rejected Unavailable CapacityExceeded
    DeadlineExceeded ShuttingDown ProtocolError InvalidOperation DataLost InternalFailure
    HttpError HttpRequest HttpContext HttpResponse handler_group Workers Health FrameworkRuntime
    ChannelClient RouteClient FanoutClient BoundSessions ChannelRuntimeOptions MetadataPolicy
    SpotManager SpotClient SpotPublisher ActorManager ActorClient LocationQuery RouteMeshRuntime
    ClientServerRuntime FanoutRuntime Spot EntrySpot Actor Join Relocation Session
    handler actor_handler timer subscription
"""


def test_every_promised_name_is_exported():
    assert set(PROMISED.split()) - set(zl.__all__) == set()


def test_each_name_has_one_meaning_and_hides_no_subpackage():
    meanings = collections.defaultdict(set)
    for package in PACKAGES:
        for name in package.__all__:
            meanings[name] |= {id(getattr(package, name)), id(getattr(zl, name))}
    assert [name for name, objects in meanings.items() if len(objects) > 1] == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Spott'"):
        _ = zl.Spott


OPTIONAL = "hiredis httptools httpx msgpack google.protobuf prometheus_client opentelemetry.sdk"
SERVER = " ".join(f"zlink_trio.{name}" for name in zl._PACKAGES[2:])


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import zlink_trio.connector, zlink_trio as zl; zl.Request, zl.NotFound", f"zmq {SERVER}"),
        ("from zlink_trio import *; import zlink_trio.testing", "zmq"),
    ],
    ids=["connector", "core"],
)
async def test_an_import_loads_only_what_it_needs(processes, code, absent):
    process = processes.python("-c", f"{code}; import sys; print(*sys.modules)")
    assert await process.wait() == 0
    assert set(process.output.split()) & {*absent.split(), *OPTIONAL.split()} == set()
