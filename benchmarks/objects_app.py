"""The application that the object rows run, with default settings."""

from __future__ import annotations

import argparse
import time

import attrs

import zlink_trio as zl

cli = argparse.ArgumentParser()
cli.add_argument("work")
cli.add_argument("--store")
cli.add_argument("--seconds", type=float, default=3)
cli.add_argument("--callers", type=int, default=100)
cli.add_argument("--objects", type=int, default=1)
cli.add_argument("--state", type=int, default=0, help="bytes of state in each Spot")
cli.add_argument("--durable", action="store_true")
cli.add_argument("--remote", action="store_true", help="another process hosts the objects")
args = cli.parse_args()

lateness: list[float] = []
events: list[float] = []


@attrs.frozen
class Text(zl.Request["Text"]):
    value: str


@attrs.frozen
class Add(zl.Request[int]):
    amount: int = 1


@attrs.frozen
class Event:
    sent: float


@attrs.frozen
class Item:
    id: int
    name: str
    count: int


def items() -> list[Item]:
    return [Item(n, f"an item's name {n:012}", n % 7) for n in range(args.state // 64)]


@attrs.frozen
class Inventory(zl.Request["Inventory"]):
    items: list[Item]


@attrs.frozen
class Churn(zl.Request[None]):
    pass


@attrs.define
class Tally:
    total: int = 0
    items: list[Item] = attrs.Factory(items)


class Counter(zl.Spot):
    state: Tally

    @zl.handler
    async def echo(self, request: Text) -> Text:
        return request

    @zl.handler
    async def add(self, request: Add) -> int:
        self.state.total += request.amount
        return self.state.total

    @zl.handler
    async def swap(self, request: Inventory) -> Inventory:
        return request

    @zl.handler
    def churn(self, request: Churn) -> None:
        ends = time.perf_counter() + 100e-6
        while time.perf_counter() < ends:
            pass


class Room(zl.Spot):
    state: Tally

    @zl.subscription("news", "all")
    def hear(self, event: Event) -> None:
        events.append(time.perf_counter() - event.sent)


class Arena(zl.Spot):
    state: Tally

    @zl.timer(0.05)
    def step(self, tick: zl.Tick) -> None:
        self.state.total += 1
        lateness.append(tick.lateness + 0.05 * tick.skipped)


class Player(zl.Actor):
    state: Tally


def make_app(*, hosts: bool) -> zl.App:
    app = zl.App()

    @app.add_zlink_framework
    def configure(options: zl.Options) -> None:
        if args.store:
            options.add_location_store(args.store)
        mesh = options.add_route_mesh("bench").listen()
        if hosts:
            mesh.channel("news").server()
            mesh.add_instance_spot_factory("counter", Counter, durable=args.durable)
            mesh.add_spot_factory("room", Room).add_spot_factory("arena", Arena)
            mesh.add_actor_factory("player", Player)

    return app
