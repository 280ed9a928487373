"""A typed HTTP client on httpx. It needs the ``http-client`` extra."""

from zlink_trio.codecs.formats import import_extra

import_extra("httpx", "http-client")

from zlink_trio.http_client.client import HttpClient  # noqa: E402
from zlink_trio.http_client.replies import Download, HttpReply, HttpStatusError  # noqa: E402

__all__ = ["Download", "HttpClient", "HttpReply", "HttpStatusError"]
