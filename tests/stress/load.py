"""Paced clients of the game, which come and go, and the checks on what they are told."""

import collections
import contextlib
import itertools
import random

import trio

import zlink_trio as zl
from tests.stress.game import Login, Move, Play, Tick
from tests.stress.nodes import Cut
from zlink_trio.connector import open_connector

PASSING = {503, 504}
PASSING_KINDS = {"Unavailable", "DeadlineExceeded", "ShuttingDown"}


class Account:
    """What the depositors of one wallet know. Each deposit is 1, and answers with the total."""

    def __init__(self):
        self.confirmed = set()
        self.highest = 0
        self.unknown = 0


class Load:
    """``faults`` has each answer that no restart or partition excuses."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.accounts = {}
        self.counts = collections.Counter()
        self.faults = []
        self.running = True
        self._dice = random.Random(1)
        self._names = itertools.count()
        self.open_wallets()

    def open_wallets(self):
        self.accounts |= {f"w{next(self._names)}": Account() for _ in range(12)}

    async def repeat(self, visit):
        while self.running:
            try:
                await visit(self._dice.choice(self.nodes))
            except* Cut:
                self.counts["cut"] += 1
            await self._pause(0.2)

    async def deposit(self, node):
        async with node.connect() as client:
            for _ in self._turns(20):
                await self._deposit(client, self._dice.choice(list(self.accounts)[-24:]))
                await self._pause(0.1)

    async def browse(self, node):
        async with node.connect(self._dice.choice(["http", "https"])) as client:
            for _ in self._turns(40):
                text = "x" * self._dice.choices([10, 2000, 200_000], [80, 19, 1])[0]
                path = self._dice.choice(["/echo", "/thread", "/relay", "/relay", "/pages"])
                target = f"/pages/{next(self._names)}" if path == "/pages" else path
                reply = await client.call(f"POST {target}", {"text": text})
                if reply.status in PASSING:
                    self.counts["refused"] += 1
                elif reply.status == 204 or (reply.status == 200 and reply.json() == text):
                    self.counts[path] += 1
                else:
                    self.faults.append(f"{target}: {reply.status} {reply.body[:200]}")
                await self._pause(0.05)
            if self._dice.random() < 0.3:
                with contextlib.suppress(trio.BrokenResourceError):
                    await client.send(
                        b"POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n"
                    )

    async def play(self, node):
        urls = [node.url(scheme) for scheme in ("tcp", "ws", "tls", "wss")]
        url = self._dice.choice([*urls, f"ws://{node.host}:{node.port}/stream"])
        context = node.certificate.context if url in urls[2:] else None
        try:
            # One in three vanishes in mid-game, without a goodbye.
            with trio.move_on_after(self._dice.uniform(0, 5) if self._dice.random() < 0.3 else 60):
                async with open_connector(url, reconnect=False, ssl_context=context) as client:
                    await self._play(client)
        except zl.FrameworkError as error:
            # A player whose node crashed is gone, or is back in a lobby that takes no moves.
            if error.kind.name not in {*PASSING_KINDS, "NotFound"}:
                self.faults.append(f"{url}: {error!r}")
            self.counts["interrupted"] += 1

    async def audit(self):
        """Hold each wallet against its receipts. The cluster must be whole and the load over."""
        for name, account in self.accounts.items():
            totals = {await self.balance(node, name) for node in self.nodes}
            least = len(account.confirmed)
            if len(totals) != 1 or not least <= min(totals) <= least + account.unknown:
                self.faults.append(
                    f"{name} holds {totals} after {least} confirmed and {account.unknown} unknown"
                )

    async def balance(self, node, name):
        with trio.fail_after(60):
            while True:
                receipt = (await node.call(f"POST /wallets/{name}", {"amount": 0})).json()
                if receipt["total"] is not None:
                    return receipt["total"]
                await trio.sleep(0.2)

    async def _deposit(self, client, name):
        account = self.accounts[name]
        before = account.highest
        account.unknown += 1
        reply = await client.call(f"POST /wallets/{name}", {})
        if reply.status != 200:
            if reply.status not in PASSING:
                self.faults.append(f"{name}: {reply.status} {reply.body[:200]}")
            return
        total, error, may_have_run = reply.json().values()
        if total is None:
            account.unknown -= not may_have_run
            self.counts["unsure" if may_have_run else "refused"] += 1
            if error not in PASSING_KINDS:
                self.faults.append(f"{name}: {error}")
            return
        if total <= before or total in account.confirmed:
            self.faults.append(f"{name} answered {total} twice, or after {before}")
        account.unknown -= 1
        account.confirmed.add(total)
        account.highest = max(account.highest, total)
        self.counts["deposits"] += 1

    async def _play(self, client):
        client.ignore(Tick)
        await client.request(Login(f"p{next(self._names)}"))
        await client.request(Play())
        self.counts["games"] += 1
        for number in self._turns(40):
            if (moves := await client.request(Move("x" * number))) != number + 1:
                self.faults.append(f"move {number + 1} of a player was counted as {moves}")
                return
            self.counts["moves"] += 1
            await self._pause(0.2)

    def _turns(self, most):
        return itertools.takewhile(lambda _: self.running, range(self._dice.randint(1, most)))

    async def _pause(self, mean):
        await trio.sleep(self._dice.uniform(0, 2 * mean))


def verdict(faults):
    """Print the outcome, and give the exit code."""
    for fault, count in collections.Counter(faults).most_common(20):
        print(f"FAULT ({count}x): {fault}")
    print("FAILED" if faults else "passed")
    return int(bool(faults))
