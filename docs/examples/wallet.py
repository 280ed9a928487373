"""Wallets that apply each payment exactly once, however often it is sent.

python wallet.py --http 8080 --store sqlite:///wallets.db
curl --json '{"id": "order-17", "amount": 5, "issued_at": '$(date +%s)'}' localhost:8080/wallets/ann

An error with ``may_have_run`` leaves the outcome open. The caller sends the same payment again, and
the wallet knows it by its receipt, which was committed in the same write as the balance.
"""

import argparse
import time

import attrs
import trio

import zlink_trio as zl

REMEMBER_SECONDS = 3600


@attrs.frozen
class Receipt:
    amount: int
    issued_at: float
    accepted: bool
    balance: int


@attrs.frozen
class Pay(zl.Request[Receipt]):
    """The payer picks ``id`` and ``issued_at`` once, and repeats both. Below 0 is a withdrawal."""

    owner: str
    id: str = attrs.field(validator=attrs.validators.max_len(64))
    amount: int
    issued_at: float


@attrs.define
class Account:
    balance: int = 0
    receipts: dict[str, Receipt] = attrs.Factory(dict)
    forgotten_before: float = 0


class Wallet(zl.Spot):
    state: Account

    @zl.handler
    def pay(self, payment: Pay) -> Receipt:
        account = self.state
        if (receipt := account.receipts.get(payment.id)) is not None:
            if receipt.amount != payment.amount:
                raise zl.AlreadyExists("that id belongs to another payment")
            return receipt

        # Receipts cannot be kept for ever, so a payment too old to have one is refused.
        now = time.time()
        oldest = account.forgotten_before = max(account.forgotten_before, now - REMEMBER_SECONDS)
        if not oldest <= payment.issued_at <= now + REMEMBER_SECONDS:
            raise zl.Rejected("issued_at is too far from the present")
        account.receipts = {k: r for k, r in account.receipts.items() if r.issued_at >= oldest}

        # A refusal is returned, not raised: raising would roll its receipt back, and a copy of
        # the payment that is still on its way could succeed after the payer was told no.
        accepted = account.balance + payment.amount >= 0
        if accepted:
            account.balance += payment.amount
        receipt = Receipt(payment.amount, payment.issued_at, accepted, account.balance)
        account.receipts[payment.id] = receipt
        return receipt


async def pay(payment: Pay, spots: zl.SpotClient) -> Receipt:
    """Retry through a failover. After a 503 or 504, the HTTP client may do the same."""
    give_up = trio.current_time() + 20
    while True:
        try:
            return await spots.request(f"wallet/{payment.owner}", payment, activate="wallet")
        except (zl.Unavailable, zl.DeadlineExceeded):
            if trio.current_time() > give_up:
                raise
        await trio.sleep(0.2)


def configure(options: zl.Options, store: str, port: int) -> None:
    options.add_location_store(store)
    mesh = options.add_route_mesh("wallets").listen()
    mesh.add_instance_spot_factory("wallet", Wallet, durable=True)
    http = options.http().listen(f"http://127.0.0.1:{port}")
    http.map_post("/wallets/{owner}", pay)
    http.map_readiness("/ready")


if __name__ == "__main__":
    cli = argparse.ArgumentParser()
    cli.add_argument("--http", type=int, required=True)
    cli.add_argument("--store", required=True, help="sqlite:///file or redis://host:port")
    args = cli.parse_args()
    app = zl.App()
    app.add_zlink_framework(lambda options: configure(options, args.store, args.http))
    raise SystemExit(trio.run(app.run))
