"""The parser of the ``fast`` extra."""

from __future__ import annotations

import re

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from zlink_trio.http.heads import Fields, Head, parse_with_h11

# llhttp also takes HTTP/0.9, RTSP and ICE lines, and some that end in a bare LF.
_usual_line = re.compile(rb"([A-Z]+) (/[!-~]*) HTTP/1\.1\r\n").match


class LlhttpParser:
    # httptools looks each callback up for each parser, and a miss costs more than a None.
    on_url = on_body = on_headers_complete = on_message_begin = on_message_complete = None
    on_chunk_header = on_chunk_complete = None

    def __init__(self) -> None:
        self._fields: Fields = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields[name.lower()] = value.rstrip()

    def parse(self, head: bytes) -> Head:
        if line := _usual_line(head):
            fields = self._fields = {}
            try:
                HttpRequestParser(self).feed_data(head)
            except HttpParserUpgrade:
                pass
            except HttpParserError:
                return parse_with_h11(head)
            if (
                head.count(b"\n") == len(fields) + 2  # No header is repeated or folded.
                and b"host" in fields
                and b"transfer-encoding" not in fields
                and len(fields.get(b"content-length", b"")) <= 20
            ):
                return line[1], line[2], True, fields
        return parse_with_h11(head)
