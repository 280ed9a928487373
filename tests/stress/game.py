"""A host with every feature. As a program it is one node of the soak or the partition run."""

import argparse
import gc
import os
import threading

import attrs
import trio

import zlink_trio as zl

LINGER = 3.0
"""How long an unused room, wallet or player stays."""


@attrs.frozen
class Echo(zl.Request[str]):
    text: str


@attrs.frozen
class News:
    text: str


@attrs.frozen
class Deposit(zl.Request[int]):
    wallet: str
    amount: int = 1


@attrs.frozen
class Receipt:
    total: int | None
    error: str = ""
    may_have_run: bool = True


@attrs.frozen
class Visit(zl.Request[None]):
    page: str


@attrs.frozen
class Login(zl.Request[None]):
    name: str


@attrs.frozen
class Play(zl.Request[None]):
    pass


@attrs.frozen
class Move(zl.Request[int]):
    padding: str = ""


@attrs.frozen
class Tick:
    moves: int


@attrs.define
class Count:
    value: int = 0


class Wallet(zl.Spot):
    state: Count

    @zl.handler
    def deposit(self, request: Deposit) -> int:
        self.state.value += request.amount
        return self.state.value


class Page(zl.Spot):
    @zl.handler
    def visit(self, request: Visit) -> None:
        pass


class Player(zl.Actor):
    state: Count


class Lobby(zl.EntrySpot):
    @zl.actor_handler(client=True)
    def play(self, player: Player, request: Play) -> zl.Join[None]:
        return zl.Join.any("room", request)


class Room(zl.Spot):
    state: Count

    @zl.actor_handler(client=True)
    def move(self, player: Player, request: Move) -> int:
        self.state.value += 1
        player.state.value += 1
        return player.state.value

    @zl.timer(0.5)
    def tick(self) -> None:
        self.context.broadcast(Tick(self.state.value), latest=True)

    def on_actor_left(self) -> None:
        if not self.context.actors:
            self.context.close()


class Gateway(zl.Session):
    def __init__(self, actors: zl.ActorManager) -> None:
        self._actors = actors

    @zl.handler
    def echo(self, request: Echo) -> str:
        return request.text

    @zl.handler
    async def login(self, request: Login) -> None:
        player = await self._actors.get_or_create("player", request.name)
        await self.context.bind(player.ref)


async def echo(request: Echo) -> str:
    return request.text


async def hear(event: News) -> None:
    pass


def echo_in_a_thread(request: Echo) -> str:
    return request.text


async def relay(request: Echo, channels: zl.ChannelClient, events: zl.FanoutClient) -> str:
    await events.publish("news", News(request.text))
    return await channels.request("remote", Echo(await channels.request("near", request)))


async def visit(request: Visit, spots: zl.SpotClient) -> None:
    await spots.request(f"page/{request.page}", request, activate="page")


async def deposit(request: Deposit, spots: zl.SpotClient) -> Receipt:
    try:
        wallet = f"wallet/{request.wallet}"
        return Receipt(await spots.request(wallet, request, activate="wallet", timeout=3))
    except zl.FrameworkError as error:
        return Receipt(None, error.kind.name, error.may_have_run)


async def vitals(meshes: zl.RouteMeshRuntime) -> dict[str, int]:
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "KiB": resident // 1024,
        "objects": len(gc.get_objects()),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "peers": sum(peer.state is zl.PeerState.READY for peer in meshes.status("game").peers),
    }


def declare(options, *, host="127.0.0.1", port=0, pem=None, durable=True, **stream_limits):
    """With a ``port``, HTTP takes it and the stream node's listeners the next ones."""
    options.messaging().bind_host = host
    mesh = options.add_route_mesh("game").listen()
    mesh.channel("near").server().add_handler(echo)
    mesh.add_entry_spot(Lobby)
    mesh.add_spot_factory("room", Room, max_actors=4, idle_timeout=None)
    mesh.add_instance_spot_factory("wallet", Wallet, durable=durable, idle_timeout=LINGER)
    mesh.add_instance_spot_factory("page", Page, idle_timeout=LINGER)
    mesh.add_actor_factory("player", Player, disconnect_grace=LINGER)
    remote = options.add_client_server_channel("remote")
    remote.server().add_handler(echo)
    remote.client()
    news = options.add_fanout_channel("news")
    news.enable_publisher()
    news.enable_subscriber().add_handler(hear)

    edge = options.add_stream_node("edge", **stream_limits).session(Gateway)
    for offset, scheme in enumerate(("tcp", "ws", "tls", "wss")[: 4 if pem else 2], 1):
        edge.listen(f"{scheme}://{host}:{port and port + offset}")
    http = options.http().listen(f"http://{host}:{port}")
    if pem:
        edge.configure_tls(certificate_file=pem, private_key_file=pem)
        http.listen(f"https://{host}:{port and port + 5}")
        http.configure_tls(certificate_file=pem, private_key_file=pem)
    http.map_stream("/stream", "edge").map_readiness("/ready").map_get("/vitals", vitals)
    http.map_post("/echo", echo).map_post("/thread", echo_in_a_thread).map_post("/relay", relay)
    http.map_post("/pages/{page}", visit).map_post("/wallets/{wallet}", deposit)
    return mesh


def main():
    cli = argparse.ArgumentParser()
    cli.add_argument("--host", default="127.0.0.1")
    cli.add_argument("--port", type=int, required=True)
    cli.add_argument("--store")
    cli.add_argument("--lease", type=float, default=6.0)
    cli.add_argument("--pem")
    cli.add_argument("--patience", type=float, help="the time that a slow client gets")
    args = cli.parse_args()
    app = zl.App()

    @app.add_zlink_framework
    def configure(options):
        if args.store:
            options.add_location_store(args.store, lease=args.lease)
        options.messaging().secret = os.environ.get("MESH_SECRET")
        limits = {}
        if seconds := args.patience:
            waits = ("head", "body", "write", "handshake", "idle")
            options.http().limits(**{f"{wait}_timeout": seconds for wait in waits})
            options.messaging().peer_timeout = seconds
            options.messaging().probe_interval = seconds / 4
            limits = {"handshake_timeout": seconds, "bind_timeout": seconds}
        where = {"host": args.host, "port": args.port, "pem": args.pem}
        declare(options, **where, durable=bool(args.store), **limits)

    raise SystemExit(trio.run(app.run))


if __name__ == "__main__":
    main()
