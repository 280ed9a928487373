"""A session class with a handler for each thing that tests want a server to do."""

import attrs

import zlink_trio as zl
from tests.streams.rig import Journal


@attrs.frozen
class Text:
    text: str


@attrs.frozen
class Echo(zl.Request[Text]):
    text: str


@attrs.frozen
class Blow:
    """Pushes ``count`` packets of ``size`` characters."""

    size: int
    count: int = 1
    compress: bool = False


@attrs.frozen
class Grow(zl.Request[Text]):
    size: int


class Probe(zl.Session):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def on_connected(self):
        self.journal.context = self.context
        self.journal.append("connected")

    async def on_disconnected(self):
        self.journal.append(self.context.close_reason)

    @zl.handler
    def echo(self, request: Echo) -> Text:
        return Text(request.text)

    @zl.handler(name="Note")
    def note(self, message: Text) -> None:
        self.journal.append(message.text)

    @zl.handler(name="Hold")
    async def hold(self) -> str:
        self.journal.append("holding")
        await self.journal.gate.wait()
        self.journal.append("released")
        return "done"

    @zl.handler
    def blow(self, message: Blow) -> None:
        for _ in range(message.count):
            self.context.push(Text("x" * message.size), compress=message.compress)

    @zl.handler
    def grow(self, request: Grow) -> Text:
        return Text("x" * request.size)

    @zl.handler(name="Crash")
    def crash(self) -> None:
        raise KeyError("the password is hunter2")

    @zl.handler(name="Refuse")
    def refuse(self) -> None:
        raise zl.Rejected("not today", detail="node 10.0.0.7")

    @zl.handler(name="Logout")
    def logout(self) -> str:
        self.context.close("see you")
        return "bye"
