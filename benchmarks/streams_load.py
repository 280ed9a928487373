"""The load generator: ``python -m benchmarks.streams_load JOB``, where JOB is a ``Job`` as JSON.

Every message holds a text that names its speaker. Deliveries are counted by searching the received
bytes for it, and a latency is the time until a speaker sees its own text come back.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import json
import resource
import select
import ssl
import sys
import time

import attrs

from benchmarks.harness import cpu_seconds, rss
from benchmarks.streams_clients import CLIENTS, Client

MARK = b" says hello"
WARM_UP = 0.3


@attrs.frozen
class Work:
    rooms: int = 1
    size: int = 100  # Clients in each room.
    speakers: int = 0  # In each room.
    requests: bool = False  # Speakers ask their own actor, and nobody joins a room.
    joins: bool = True
    ticking: bool = False  # Once all have joined, each room speaks by itself at 20 Hz.
    padding: int = 0
    rate: float = 0  # Messages a second in all. At 0, a speaker waits for its last to come back.
    flood: bool = False  # One more client sends as fast as the server reads.


@attrs.frozen
class Job:
    product: str
    url: str
    pids: list[int]
    seconds: float
    work: Work
    ca_file: str | None = None


class Member:
    def __init__(self, client: Client, number: int, work: Work, speaks: bool) -> None:
        self.client = client
        self.socket = client.socket
        self.text = b"%05d%s" % (number, MARK) if speaks else b""
        text = "." * work.padding + self.text.decode()
        self.message = (client.ask if work.requests else client.say)(text) if speaks else b""
        self.sent: collections.deque[float] = collections.deque()
        self.tail = b""

    def speak(self, when: float) -> None:
        self.sent.append(when)
        self.socket.sendall(self.message)


class Load:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._tls = ssl.create_default_context(cafile=job.ca_file) if job.ca_file else None
        self._poll = select.epoll()
        self._members: dict[int, Member] = {}
        self._speakers: list[Member] = []
        self._keepalives: collections.deque[tuple[float, Client]] = collections.deque()
        self._flooder: Client | None = None
        self._flood = self._unsent = memoryview(b"")
        self._deliveries = 0
        self._latencies: list[float] = []

    def run(self) -> dict[str, object]:
        job, work = self._job, self._job.work
        empty = sum(map(rss, job.pids))
        for number in range(work.rooms * work.size):
            room = f"r{number // work.size}" if work.joins and not work.requests else None
            client = self._connect(f"c{number}", room)
            member = Member(client, number, work, speaks=number % work.size < work.speakers)
            self._members[client.socket.fileno()] = member
            self._poll.register(client.socket, select.EPOLLIN)
            if member.text:
                self._speakers.append(member)
            if client.period:
                self._keepalives.append((time.perf_counter() + client.period, client))
            self._keep_alive(time.perf_counter())
        if work.flood:
            self._flooder = self._connect("flooder", None)
            self._flood = memoryview(self._flooder.ask("flood") * 1000)
        if work.ticking:
            for member in list(self._members.values())[:: work.size]:
                member.socket.sendall(member.client.say(f"clock{MARK.decode()}"))
        if not work.rate:
            for speaker in self._speakers:
                speaker.speak(time.perf_counter())
        self._drive(WARM_UP)
        self._deliveries, self._latencies = 0, []
        cpu, began = sum(map(cpu_seconds, job.pids)), time.perf_counter()
        self._drive(job.seconds)
        return {
            "seconds": time.perf_counter() - began,
            "cpu": sum(map(cpu_seconds, job.pids)) - cpu,
            "deliveries": self._deliveries,
            "latencies": self._latencies,
            "empty": empty,
            "memory": sum(map(rss, job.pids)),
        }

    def _connect(self, name: str, room: str | None) -> Client:
        client = CLIENTS[self._job.product](self._job.url, self._tls)
        client.enter(name, room, self._job.work.ticking)
        client.socket.setblocking(False)
        return client

    def _drive(self, seconds: float) -> None:
        rate, turn = self._job.work.rate, 0
        due = now = time.perf_counter()
        end = now + seconds
        while now < end:
            # A latency counts from when the message was due, so a stall hides none of it.
            while rate and due <= now:
                self._speakers[turn % len(self._speakers)].speak(due)
                due, turn = due + 1 / rate, turn + 1
            self._keep_alive(now)
            if self._flooder is not None:
                self._pour(self._flooder)
            for descriptor, _ in self._poll.poll(0 if rate else 0.01):
                self._receive(self._members[descriptor])
            now = time.perf_counter()

    def _receive(self, member: Member) -> None:
        try:
            # More than a round of messages, or listeners fall behind speakers and are cut off.
            data = member.socket.recv((1 << 16) + 64 * self._job.work.padding)
        except ssl.SSLWantReadError:
            return
        if not data:
            raise ConnectionError(f"the server closed a connection after {member.tail!r}")
        self._deliveries += (member.tail[1 - len(MARK) :] + data).count(MARK)
        if member.text:
            for _ in range((member.tail[1 - len(member.text) :] + data).count(member.text)):
                now = time.perf_counter()
                self._latencies.append(now - member.sent.popleft())
                if not self._job.work.rate:
                    member.speak(now)
        member.tail = data[-64:]

    def _keep_alive(self, now: float) -> None:
        while self._keepalives and self._keepalives[0][0] <= now:
            _, client = self._keepalives.popleft()
            client.socket.sendall(client.keepalive)
            self._keepalives.append((now + client.period, client))

    def _pour(self, flooder: Client) -> None:
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent or self._flood
            self._unsent = self._unsent[flooder.socket.send(self._unsent) :]
        with contextlib.suppress(BlockingIOError):
            flooder.socket.recv(1 << 16)


if __name__ == "__main__":
    gc.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    fields = json.loads(sys.argv[1])
    print(json.dumps(Load(Job(**{**fields, "work": Work(**fields["work"])})).run()))
