"""Runs an application's real code as a cluster in memory, on trio's virtual clock.

async def test_counting(autojump_clock):
    async with cluster(configure, nodes=2) as nodes:
        reply = await nodes.http.post("/counters/visits", {"amount": 1})
"""

from zlink_trio.testing.clusters import Cluster, cluster
from zlink_trio.testing.http import Http, Response
from zlink_trio.testing.nodes import Node
from zlink_trio.testing.store import Fault, FaultyStore, StoreCall

__all__ = ["Cluster", "Fault", "FaultyStore", "Http", "Node", "Response", "StoreCall", "cluster"]
