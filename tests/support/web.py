"""An HTTP server inside the test, and two clients for it: httpx, and bare bytes."""

import contextlib
import functools
import json
import ssl

import attrs
import httpx
import pytest
import trio
import trustme

import zlink_trio as zl
from tests.support.hosts import make_app

PATIENCE = 20


@attrs.frozen
class Reply:
    status: int
    lines: list
    body: bytes

    @property
    def headers(self):
        return dict(self.lines)

    def json(self):
        assert self.headers["content-type"] == "application/json"
        return json.loads(self.body)


class RawClient:
    """Sends exactly the bytes it is given, and reads replies without any HTTP library."""

    def __init__(self, stream):
        self.stream = stream
        self._buffer = b""

    async def send(self, data):
        await self.stream.send_all(data)

    async def ask(self, data, **options):
        await self.send(data)
        return await self.reply(**options)

    async def reply(self, *, head_only=False):
        while b"\r\n\r\n" not in self._buffer:
            assert await self._more(), f"closed after {self._buffer!r}"
        head, _, self._buffer = self._buffer.partition(b"\r\n\r\n")
        first, *rest = head.decode("latin-1").split("\r\n")
        assert first.startswith("HTTP/1.1 ")
        pairs = (line.partition(":") for line in rest)
        lines = [(name.lower(), value.strip()) for name, _, value in pairs]
        size = 0 if head_only else int(dict(lines).get("content-length", 0))
        return Reply(int(first.split()[1]), lines, await self.read(size))

    async def read(self, size):
        while len(self._buffer) < size:
            assert await self._more(), "closed in the middle of a body"
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    async def closed(self):
        """Whether the server closes without sending anything more."""
        return not self._buffer and not await self._more()

    async def _more(self):
        with trio.fail_after(PATIENCE):
            data = await self.stream.receive_some(1 << 20)
        self._buffer += data
        return bool(data)


class Web:
    def __init__(self, app, client, streams):
        self.app = app
        self.client = client
        self.port = app.get(zl.HttpRuntime).port
        self._streams = streams

    async def connect(self):
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        return RawClient(await self._streams.enter_async_context(stream))

    async def ask(self, data, **options):
        return await (await self.connect()).ask(data, **options)

    def metric(self, name, **labels):
        return self.app.metrics().value(f"zlink.http.{name}", **labels)


def request(line, *headers, body=None):
    """The bytes of an HTTP/1.1 request. ``line`` is the method and the target."""
    lines = [f"{line} HTTP/1.1", "Host: test", *headers]
    if body is not None:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join((*lines, "", "")).encode() + (body or b"")


@attrs.frozen
class Certificates:
    certificate: str
    key: str
    ca: str

    def trusting(self):
        return ssl.create_default_context(cafile=self.ca)


def issue_certificates(folder):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "::1")
    paths = Certificates(*(str(folder / name) for name in ("cert.pem", "key.pem", "ca.pem")))
    issued.cert_chain_pems[0].write_to_path(paths.certificate)
    issued.private_key_pem.write_to_path(paths.key)
    authority.cert_pem.write_to_path(paths.ca)
    return paths


@pytest.fixture(scope="session")
def server_certificates(tmp_path_factory):
    return issue_certificates(tmp_path_factory.mktemp("tls"))


@contextlib.asynccontextmanager
async def serve_http(routes, *configurers, parser="auto", listen=0, verify=False, prepare=None):
    """``routes`` takes the HTTP builder, ``configurers`` the options, ``prepare`` the app."""
    app = make_app(
        lambda options: routes(options.http().listen(listen).parser(parser)), *configurers
    )
    if prepare is not None:
        prepare(app)
    async with app.running(), contextlib.AsyncExitStack() as streams:
        url = app.get(zl.HttpRuntime).url
        async with httpx.AsyncClient(
            base_url=url, verify=verify, trust_env=False, timeout=PATIENCE
        ) as client:
            yield Web(app, client, streams)


@pytest.fixture(params=["h11", "httptools"])
def web_server(request):
    """``serve_http``, once for each parser."""
    return functools.partial(serve_http, parser=request.param)


async def startup_problems(routes, *configurers):
    app = make_app(lambda options: routes(options.http().listen(0)), *configurers)
    with pytest.raises(zl.ConfigurationError) as caught:
        async with app.running():
            pass
    return str(caught.value)
