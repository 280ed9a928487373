import pytest

import zlink_trio as zl
from zlink_trio.net.endpoints import Endpoint, parse_endpoint

SCHEMES = ("tcp", "wss")


@pytest.mark.parametrize(
    ("text", "endpoint", "again"),
    [
        (" TCP://LocalHost:0/ ", Endpoint("tcp", "localhost", 0), "tcp://localhost:0"),
        ("tcp://[::1]:7", Endpoint("tcp", "::1", 7), "tcp://[::1]:7"),
        ("wss://a/b?c=d", Endpoint("wss", "a", 443, "/b?c=d"), "wss://a:443/b?c=d"),
        ("wss://a?c", Endpoint("wss", "a", 443, "/?c"), "wss://a:443/?c"),
    ],
)
def test_endpoints_read_and_print(text, endpoint, again):
    assert parse_endpoint(text, SCHEMES) == endpoint
    assert str(endpoint) == again


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("localhost:80", "no scheme"),
        ("udp://a:1", "wrong scheme"),
        ("tcp://a", "no port"),
        ("tcp://:1", "no host"),
        ("tcp://a:65536", "port from 0 to 65535"),
        ("tcp://::1:80", "brackets"),
        ("tcp://[::1:80", "malformed host"),
        (None, "not a string"),
    ],
)
def test_a_bad_endpoint_names_its_fault(text, cause):
    with pytest.raises(zl.ConfigurationError, match=cause):
        parse_endpoint(text, SCHEMES)
