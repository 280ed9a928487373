"""A gateway in the test's own process that loads room nodes and remembers all that it was told."""

import collections
import contextlib
import functools
import itertools

import attrs
import trio

import zlink_trio as zl
from tests.deploys import node as program
from tests.deploys.node import Beat, Echo, Entry, Read, Write
from tests.support.hosts import make_app, until
from tests.support.processes import PATIENCE
from zlink_trio.connector import Disconnected, open_connector
from zlink_trio.hosting.lifecycle import unwrapped


@attrs.frozen
class Login(zl.Request[None]):
    kind: str
    name: str


class Door(zl.Session):
    def __init__(self, actors: zl.ActorManager):
        self._actors = actors

    @zl.handler
    async def login(self, request: Login) -> None:
        await self.context.bind((await self._actors.get_or_create(request.kind, request.name)).ref)


@attrs.define
class Writer:
    """Writes 0, 1, 2 and so on to one log, and never repeats a number."""

    name: str
    log: str
    accepted: list[int] = attrs.Factory(list)
    failures: dict[int, zl.FrameworkError] = attrs.Factory(dict)


class Checker:
    def __init__(self, processes, folder, url, lease, peer_timeout):
        self.writers = []
        self.told = []  # Each Entry in a reply or a push.
        self.pushes = {}
        self.beats = []
        self.nodes = {}
        self.nursery = None
        self.app = make_app(self._configure)
        self._processes = processes
        self._folder = folder
        self._url, self._lease, self._peer_timeout = url, lease, peer_timeout
        self._readers = {}
        self._writing = 0
        self._stopping = False

    def _configure(self, options):
        async def witness(beat: Beat) -> None:
            self.beats.append(beat)

        options.add_location_store(self._url, lease=self._lease, poll_interval=0.1)
        options.messaging().probe_interval = self._peer_timeout / 5
        options.messaging().peer_timeout = self._peer_timeout
        options.messaging().request_timeout = PATIENCE
        mesh = options.add_route_mesh("m").listen().set_routing_id("gateway")
        mesh.channel("witness").server().add_handler(witness)
        mesh.channel("echo").client()
        options.add_stream_node("edge").listen("tcp://127.0.0.1:0").session(Door)

    def launch(self):
        name = f"n{len(self.nodes)}"
        settings = ["--lease", self._lease, "--peer-timeout", self._peer_timeout]
        self.nodes[name] = self._processes.python(
            program.__file__, name, self._url, *settings, cwd=self._folder
        )
        return name

    async def linked(self, *names):
        mesh = self.app.get(zl.RouteMeshRuntime)
        for name in names:
            await until(lambda: self._is_up(name, mesh), PATIENCE)  # noqa: B023
        return names

    def _is_up(self, name, mesh):
        assert self.nodes[name].returncode is None, self.nodes[name].output
        return any(
            peer.node_id == name and peer.state == "ready" for peer in mesh.status("m").peers
        )

    async def start(self, count=1):
        return await self.linked(*[self.launch() for _ in range(count)])

    def arm(self, name, step, victim):
        """Have the node ``name`` kill ``victim`` at ``step``. The file it gives goes then."""
        draft = self._folder / "draft"
        draft.write_text(f"{step}:{self.nodes[victim].pid}")
        return draft.rename(self._folder / f"trap-{name}")

    async def room(self, kind, room_id):
        rooms = self.app.get(zl.SpotManager)
        ref = (await persist(rooms.get_or_create, kind, room_id)).ref
        self._readers[room_id] = functools.partial(self.app.get(zl.SpotClient).request, room_id)
        return ref

    async def player(self, kind, name, room_id):
        players = self.app.get(zl.ActorManager)
        await persist(players.get_or_create, kind, name)
        await persist(players.join, name, room_id)
        self._readers[name] = functools.partial(self.app.get(zl.ActorClient).request, name)

    async def populate(self, kind, rooms, prefix=""):
        """Rooms under load, each with a member under load whose client listens."""
        clients = {}
        for number in range(rooms):
            room_id, name = f"{prefix}{kind}-room{number}", f"{kind}-player{number}"
            await self.room(kind, room_id)
            await self.player(kind, name, room_id)
            clients[name] = await self.nursery.start(self._listen, kind, name)
            for log in (room_id, room_id, name):
                self.load(log)
        return clients

    def load(self, log, call=None):
        self.writers.append(writer := Writer(f"w{len(self.writers)}", log))
        call = call or self._readers[log]
        self._writing += 1
        self.nursery.start_soon(self._write, writer, lambda n: call(Write(writer.name, n)))

    def load_channel(self):
        writer = Writer("echo", "")
        call = functools.partial(self.app.get(zl.ChannelClient).request, "echo")
        self._writing += 1
        self.nursery.start_soon(self._write, writer, lambda n: call(Echo(n)))
        return writer

    async def _write(self, writer, call):
        for number in itertools.count():
            if self._stopping:
                break
            try:
                answer = await call(number)
            except zl.FrameworkError as error:
                writer.failures[number] = error
                await trio.sleep(0.05)
            else:
                writer.accepted.append(number)
                if isinstance(answer, Entry):
                    self.told.append(answer)
            await trio.sleep(0.02)
        self._writing -= 1

    async def _listen(self, kind, name, task_status):
        url = self.app.get(zl.StreamRuntime).url()
        async with open_connector(url, reconnect=False) as client:
            await persist(client.request, Login(kind, name))
            pushes = self.pushes[name] = []
            task_status.started(client)
            with contextlib.suppress(Disconnected):
                async for entry in client.pushes(Entry):
                    pushes.append(entry)
                    self.told.append(entry)
            await trio.sleep_forever()

    async def progress(self, writes=3):
        """Wait until every writer has had more writes accepted."""
        goals = [(writer, len(writer.accepted) + writes) for writer in self.writers]
        with trio.move_on_after(PATIENCE):
            while any(len(writer.accepted) < goal for writer, goal in goals):
                await trio.sleep(0.01)
        stuck = [
            (w.log, [*w.failures.values()][-1:]) for w, goal in goals if len(w.accepted) < goal
        ]
        assert stuck == []

    async def read(self, log):
        return await persist(self._readers[log], Read())

    async def verify(self):
        """End the load, and hold every log against all that was said about it."""
        self._stopping = True
        await until(lambda: not self._writing, PATIENCE)
        logs = {log: (await self.read(log)).entries for log in self._readers}
        for entry in self.told:
            assert logs[entry.log][entry.position : entry.position + 1] == [entry]
        for writer in self.writers:
            numbers = [entry.number for entry in logs[writer.log] if entry.writer == writer.name]
            assert [n for n in numbers if n not in writer.failures] == writer.accepted
            assert len(set(numbers)) == len(numbers)
            refused = {n for n, error in writer.failures.items() if not error.may_have_run}
            assert refused.isdisjoint(numbers)
        for pushes in self.pushes.values():
            positions = collections.defaultdict(list)
            for entry in pushes:
                positions[entry.log].append(entry.position)
            assert all(seen == sorted(set(seen)) for seen in positions.values())
        return logs

    @property
    def failures(self):
        return [error for writer in self.writers for error in writer.failures.values()]


async def persist(call, *arguments):
    """Repeat a call that is safe to repeat, since a busy machine can outlast a short lease."""
    deadline = trio.current_time() + PATIENCE
    while True:
        try:
            return await call(*arguments)
        except zl.Unavailable:
            if trio.current_time() > deadline:
                raise
        await trio.sleep(0.05)


@contextlib.asynccontextmanager
async def open_checker(processes, folder, url, *, lease=30, peer_timeout=30):
    checker = Checker(processes, folder, url, lease, peer_timeout)
    with unwrapped():
        async with checker.app.running(), trio.open_nursery() as checker.nursery:
            yield checker
            checker.nursery.cancel_scope.cancel()
            for process in checker.nodes.values():
                process.reap()
