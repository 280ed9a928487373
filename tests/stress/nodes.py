"""Nodes of ``game.py`` in processes of their own, and a cheap HTTP client for them."""

import contextlib
import json
import re
import ssl
import sys

import trio
import trustme

from tests.support.hosts import free_port
from tests.support.processes import Process
from tests.support.web import RawClient, request

MEMORY_CAP = 1 << 30
OFFSETS = {"http": 0, "tcp": 1, "ws": 2, "tls": 3, "wss": 4, "https": 5}


def block_of_ports():
    while True:
        ports = [free_port() for _ in range(6)]
        if ports[-1] == ports[0] + 5:
            return ports[0]


class Cut(Exception):
    """The connection failed or ended before the reply."""


class Client(RawClient):
    async def call(self, line, message=None):
        body = b"" if message is None else json.dumps(message).encode()
        try:
            return await self.ask(request(line, "Content-Type: application/json", body=body))
        except (AssertionError, trio.BrokenResourceError, trio.TooSlowError) as error:
            raise Cut from error


class Certificate:
    def __init__(self, folder, *hosts):
        authority = trustme.CA()
        self.pem = str(folder / "node.pem")
        authority.issue_cert(*hosts).private_key_and_cert_chain_pem.write_to_path(self.pem)
        self.context = ssl.create_default_context()
        authority.configure_trust(self.context)


class Node:
    """``prefix`` goes before the command. ``lives`` has every process that it has been."""

    def __init__(self, logs, host, port, certificate, *arguments, prefix=(), env=None):
        self.host, self.port, self.certificate = host, port, certificate
        self.lives = []
        command = [*prefix, "prlimit", f"--data={MEMORY_CAP}"]
        command += [sys.executable, "-m", "tests.stress.game"]
        command += ["--host", host, "--port", port, "--pem", certificate.pem, *arguments]
        self._launch = lambda life: Process(command, logs / f"{host}-{port}-{life}.log", logs, env)

    @property
    def process(self):
        return self.lives[-1]

    async def start(self):
        self.lives.append(self._launch(len(self.lives)))
        await self.process.wait_for_http(self.url("http") + "/ready")

    def reap(self):
        if self.lives and self.process.returncode is None:
            self.process.reap()

    def url(self, scheme):
        return f"{scheme}://{self.host}:{self.port + OFFSETS[scheme]}"

    @contextlib.asynccontextmanager
    async def connect(self, scheme="http"):
        try:
            stream = await trio.open_tcp_stream(self.host, self.port + OFFSETS[scheme])
        except OSError as error:
            raise Cut from error
        if scheme == "https":
            stream = trio.SSLStream(stream, self.certificate.context, server_hostname=self.host)
        try:
            yield Client(stream)
        finally:
            await trio.aclose_forcefully(stream)

    async def call(self, line, message=None):
        async with self.connect() as client:
            return await client.call(line, message)

    async def vitals(self):
        return (await self.call("GET /vitals")).json()

    def faults(self):
        """The tracebacks in its logs. A busy machine can cause those of a blocked loop."""
        pattern = r"^.*\n.*Traceback \(most recent call last\):\n(?:[ |+].*\n)*.*"
        found = (text for life in self.lives for text in re.findall(pattern, life.output, re.M))
        return [text for text in found if "zlink.runtime.loop" not in text]
