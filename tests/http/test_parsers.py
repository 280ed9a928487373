"""The two parsers give one verdict on every head."""

import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zlink_trio as zl
from zlink_trio.http.heads import choose_parser, parse_with_h11

fast = choose_parser("httptools")

LINES = [b"GET / HTTP/1.1", b"POST /a/b?c=d HTTP/1.1", b"OPTIONS * HTTP/1.1", b"PUT / HTTP/1.0"]
LINES += [b"CONNECT a:1 HTTP/1.1", b"GET http://a/b HTTP/1.1", b"M-SEARCH /#x HTTP/1.1"]
HEADERS = [b"Content-Length: 5", b"content-length:05 ", b"Transfer-Encoding: chunked", b"X:"]
HEADERS += [b"Connection: upgrade", b"Upgrade: h2c", b"Connection: close", b"A: b\tc \xff", b"Z: "]
HEADERS += [b"Proxy-Connection: close", b"Content-Length: " + b"0" * 19 + b"5"]
NOISE = [bytes([byte]) for byte in b'\r\n \t:,;0-+\x00\x01\x0b\x0c\x1f\x7f\x80\x85\xa0\xffAa/"(']
NOISE += [b"", b"\r\n", b"\r\n ", b"\r\n\t"]


def verdict(parse, head):
    try:
        return parse(head)
    except (zl.ProtocolError, zl.HttpError) as error:
        return type(error), str(error)


def check(line, headers, edits):
    head = b"\r\n".join((line, *headers))
    for place, width, noise in edits:
        place %= len(head) + 1
        head = head[:place] + noise + head[place + width :]
    # The session gives a parser everything from the first line's start to the first blank line.
    head = (head.lstrip(b"\r\n") + b"\r\n\r\n").partition(b"\r\n\r\n")[0] + b"\r\n\r\n"
    expected = verdict(parse_with_h11, head)
    assert verdict(fast, head) == expected, head
    return len(expected) > 2


@settings(max_examples=300)
@given(
    st.sampled_from(LINES),
    st.lists(st.sampled_from(HEADERS), max_size=4),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 2), st.binary(max_size=2)), max_size=3),
)
def test_any_bytes_anywhere(line, headers, edits):
    check(line, [b"Host: a", *headers], edits)


def test_a_request_line_cannot_hide_a_header():
    assert not check(b"CONNECT \na:1 HTTP/1.1", [b"Host: a"], [])
    assert not check(b"GET /\nContent-Length:1 HTTP/1.1", [b"Host: a"], [])


def test_every_byte_in_every_place():
    """llhttp reads each of these headers with states of its own."""
    headers = [b"Host: a", b"Content-Length: 5", b"Connection: close, a", b"Upgrade: b", b"X:"]
    for place in range(len(b"\r\n".join((b"GET /a?b HTTP/1.1", *headers))) + 1):
        for byte in range(256):
            check(b"GET /a?b HTTP/1.1", headers, [(place, 0, bytes([byte]))])


def test_near_misses():
    dice = random.Random(1)
    accepted = 0
    for _ in range(15_000):
        headers = [b"Host: a", *dice.choices(HEADERS, k=dice.randrange(4))]
        dice.shuffle(headers)
        edits = [
            (dice.randrange(1000), dice.randrange(2), dice.choice(NOISE))
            for _ in range(dice.randrange(3))
        ]
        accepted += check(dice.choice(LINES), headers, edits)
    assert 3000 < accepted < 12_000


def test_without_the_extra_auto_is_h11_and_httptools_names_the_remedy(monkeypatch):
    assert choose_parser("auto") is not parse_with_h11
    monkeypatch.setitem(sys.modules, "httptools", None)
    monkeypatch.delitem(sys.modules, "zlink_trio.http.llhttp")
    assert choose_parser("auto") is parse_with_h11
    with pytest.raises(zl.ConfigurationError, match=r"zlink-trio\[fast\]"):
        choose_parser("httptools")
