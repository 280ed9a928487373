"""What one object or caller does stays with it."""

import contextvars

import attrs
import pytest
import trio

import zlink_trio as zl
from zlink_trio.testing import cluster

TENANT = contextvars.ContextVar("tenant", default="nobody")


@attrs.frozen
class Become(zl.Request[str]):
    tenant: str


@attrs.frozen
class Keep(zl.Request[list[int]]):
    numbers: list[int]


@attrs.frozen
class Scale(zl.Request[str]):
    factor: float


@attrs.define
class Even:
    number: int = 0

    def __attrs_post_init__(self):
        if self.number % 2:
            raise ValueError("odd")


@attrs.frozen
class Set(zl.Request[int]):
    number: int | None = None


class Box(zl.Spot):
    state: Even

    async def on_initialize(self) -> None:
        if self.context.id == "hangs":
            await trio.sleep_forever()

    @zl.handler
    def become(self, request: Become) -> str:
        before = TENANT.get()
        TENANT.set(request.tenant)
        return before

    @zl.handler
    def keep(self, request: Keep) -> list[int]:
        request.numbers.append(0)
        self.kept = request.numbers
        return self.kept

    @zl.handler
    def scale(self, request: Scale) -> str:
        return type(request.factor).__name__

    @zl.handler
    def set(self, request: Set) -> int:
        if request.number is not None:
            self.state.number = request.number
        return self.state.number


def configure(options):
    options.add_route_mesh("m").listen().add_instance_spot_factory("box", Box, durable=True)


@pytest.fixture
async def ask():
    async with cluster(configure, nodes=1) as running:
        spots = running.get(zl.SpotClient)
        yield lambda id, message, **more: spots.request(id, message, activate="box", **more)


async def test_a_context_variable_left_set_reaches_no_later_turn(ask, autojump_clock):
    seen = []

    async def call(number):
        seen.append(await ask(f"box{number % 3}", Become(f"tenant{number}")))

    async with trio.open_nursery() as nursery:
        for number in range(30):
            nursery.start_soon(call, number)
    assert seen == ["nobody"] * 30


async def test_a_local_call_shares_nothing_that_can_change(ask, autojump_clock):
    request = Keep([1])
    reply = await ask("a", request)
    reply.append(9)
    assert request.numbers == [1]
    assert await ask("a", request) == [1, 0]
    assert await ask("a", Scale(2)) == "float"


async def test_state_that_its_own_class_would_refuse_fails_the_turn(ask, autojump_clock):
    assert await ask("a", Set(2)) == 2
    with pytest.raises(zl.InternalFailure, match="cannot be saved"):
        await ask("a", Set(3))
    assert await ask("a", Set()) == 2


async def test_a_start_that_hangs_frees_the_id(ask, autojump_clock):
    for _ in range(2):
        with pytest.raises(zl.DeadlineExceeded, match="did not start within 60 s"):
            await ask("hangs", Set(), timeout=100)
