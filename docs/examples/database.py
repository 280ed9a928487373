"""A blocking database driver, used from a Spot without holding up any other.

python database.py --port 8080 --path bank.db
curl --json '{"amount": 5}' localhost:8080/accounts/ada
"""

import contextlib
import sqlite3

import attrs
import trio

import zlink_trio as zl


@attrs.frozen
class Settings:
    path: str
    port: int = 8080


@attrs.frozen
class Balance:
    balance: int


@attrs.frozen
class Book(zl.Request[Balance]):
    account: str
    amount: int = attrs.field(validator=[attrs.validators.gt(-(10**9)), attrs.validators.lt(10**9)])


class Ledger:
    """Its methods block. Each opens a connection, since any worker thread may run it."""

    def __init__(self, settings: Settings) -> None:
        self._path = settings.path

    def balance(self, account: str) -> int:
        return int(self._run("select total(amount) from entries where account = ?", account)[0][0])

    def book(self, account: str, amount: int) -> None:
        self._run("insert into entries values (?, ?)", account, amount)

    def _run(self, statement: str, *values: object) -> list[tuple[float]]:
        with contextlib.closing(sqlite3.connect(self._path)) as database, database:
            database.execute("create table if not exists entries (account text, amount integer)")
            return database.execute(statement, values).fetchall()


class Account(zl.Spot):
    def __init__(self, ledger: Ledger, workers: zl.Workers) -> None:
        self._ledger = ledger
        self._workers = workers

    @zl.handler
    async def book(self, request: Book) -> Balance:
        # The turn is held across both calls, so no other booking on this account comes between.
        balance = await self._workers.run(self._ledger.balance, request.account) + request.amount
        if balance < 0:
            raise zl.Rejected("the balance is too low")
        await self._workers.run(self._ledger.book, request.account, request.amount)
        return Balance(balance)


async def book(request: Book, spots: zl.SpotClient) -> Balance:
    return await spots.request(f"account/{request.account}", request, activate="account")


def configure(options: zl.Options) -> None:
    settings = options.config().bind("", Settings)
    options.services().add_singleton(settings).add_singleton(Ledger)
    options.add_route_mesh("bank").listen().add_instance_spot_factory("account", Account)
    http = options.http().listen(f"http://127.0.0.1:{settings.port}")
    http.map_post("/accounts/{account}", book).map_readiness("/ready")


if __name__ == "__main__":
    app = zl.App()
    app.config().load_cli()
    app.add_zlink_framework(configure)
    raise SystemExit(trio.run(app.run))
