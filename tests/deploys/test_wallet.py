"""``docs/examples/wallet.py``: each payment counts once, whatever happens to its reply."""

import random
import time

import httpx
import pytest
import trio

import zlink_trio as zl
from docs.examples import wallet
from tests.support.hosts import free_port
from zlink_trio.testing import Fault, cluster


def configure(options):
    wallet.configure(options, "memory://", 0)


def payment(name, amount, age=0):
    return wallet.Pay("ann", name, amount, time.time() - age)


def pay(node, request):
    return wallet.pay(request, node.get(zl.SpotClient))


async def test_a_retry_after_the_owner_died_between_commit_and_reply(autojump_clock):
    async with cluster(configure, nodes=1) as c:
        await pay(owner := c.nodes[0], payment("salary", 100))
        caller = await c.add_node()
        owner.store.delay(after=1)

        async def crash():
            await trio.sleep(0.5)
            await owner.crash()

        rent = payment("rent", -30)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(crash)
            with pytest.raises(zl.Unavailable) as failure:
                await caller.get(zl.SpotClient).request("wallet/ann", rent)
        assert failure.value.may_have_run
        assert (await pay(caller, payment("look", 0))).balance == 70
        assert (await pay(caller, rent)).balance == 70
        assert (await pay(caller, payment("look again", 0))).balance == 70


@pytest.mark.parametrize("seed", range(3))
async def test_payments_count_once_on_a_flaky_store(seed, autojump_clock):
    chance = random.Random(seed)
    faults = []

    def flaky(call):
        if (
            call.operation == "commit"
            and call.keys[0].startswith("state/")
            and chance.random() < 0.4
        ):
            faults.append(Fault(fails=chance.choice(["before", "after", "late"]), after=0.3))
            return faults[-1]

    async with cluster(configure, nodes=2) as c:
        for node in c.nodes:
            node.store.inject(flaky)
        async with trio.open_nursery() as nursery:
            for amount in range(1, 31):
                request = payment(f"p{amount}", amount)
                for node in c.nodes:
                    nursery.start_soon(pay, node, request)
                await trio.sleep(0.1)
        assert (await pay(c.nodes[0], payment("look", 0))).balance == sum(range(1, 31))
        assert faults


async def test_a_refusal_stands_and_doubtful_payments_are_turned_away(autojump_clock):
    async with cluster(configure, nodes=1) as c:
        (node,) = c.nodes
        assert not (await pay(node, early := payment("early", -5))).accepted
        await pay(node, payment("salary", 100))
        assert not (await pay(node, early)).accepted
        with pytest.raises(zl.AlreadyExists):
            await pay(node, payment("salary", 7))
        with pytest.raises(zl.Rejected):
            await pay(node, payment("forgotten", 7, age=wallet.REMEMBER_SECONDS + 1))


async def test_the_program_knows_a_payment_after_a_restart(processes, sqlite_url):
    body = {"id": "order-17", "amount": 5, "issued_at": int(time.time())}
    for _ in range(2):
        port = free_port()
        node = processes.example("wallet.py", "--http", port, "--store", sqlite_url)
        await node.wait_for_http(f"http://127.0.0.1:{port}/ready")
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            reply = await http.post(f"http://127.0.0.1:{port}/wallets/ann", json=body)
        assert reply.json()["balance"] == 5
        assert await node.stop() == 0
