"""Every kind of call, between hosts that find each other through a store.

The hosts share one process here, so that `python messaging.py` runs by itself. With a
`sqlite://` or `redis://` URL for the store, each could be a process of its own.
"""

from typing import assert_type

import attrs
import trio

import zlink_trio as zl


@attrs.frozen
class Price:
    cents: int


@attrs.frozen
class Quote(zl.Request[Price]):
    item: str


@attrs.frozen
class Order:
    item: str


@attrs.frozen
class Sold:
    item: str


@zl.handler_group("prices")
async def quote(request: Quote) -> Price:
    return Price(100 * len(request.item))


@zl.handler_group("orders")
class TakeOrder:
    def __init__(self, events: zl.FanoutClient) -> None:
        self._events = events

    async def handle(self, order: Order) -> None:
        await self._events.publish("sales", Sold(order.item), topic="shop.fruit")


async def announce(event: Sold, context: zl.MessageContext, heard: trio.Event) -> None:
    print(f"{context.topic}: sold one {event.item}")
    heard.set()


store = zl.MemoryStore()
shop, front = zl.App(), zl.App()


@shop.add_zlink_framework
def configure_shop(options: zl.Options) -> None:
    options.add_location_store(store)
    options.handlers().discover(__name__)
    mesh = options.add_route_mesh("town").set_routing_id("shop-1").add_handler_group("prices")
    mesh.channel("prices").server().add_handler_group("prices")
    options.add_client_server_channel("orders").server().add_handler_group("orders")
    options.add_fanout_channel("sales").enable_publisher()


@front.add_zlink_framework
def configure_front(options: zl.Options) -> None:
    options.add_location_store(store)
    options.services().add_singleton(trio.Event())
    options.add_route_mesh("town").channel("prices").client()
    options.add_client_server_channel("orders").client()
    options.add_fanout_channel("sales").enable_subscriber(topics=["shop.*"]).add_handler(announce)


async def main() -> None:
    async with shop.running(), front.running():
        channels, routes = front.get(zl.ChannelClient), front.get(zl.RouteClient)
        print(assert_type(await channels.request("prices", Quote("pear")), Price))
        print(assert_type(await routes.request("town", "shop-1", Quote("fig")), Price))

        # An event reaches only the subscribers that are linked when it is published.
        async for change in shop.get(zl.FanoutRuntime).observe("sales"):
            if change.status.subscribers:
                break
        await channels.send("orders", Order("pear"))
        await front.get(trio.Event).wait()


trio.run(main)
