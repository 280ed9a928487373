"""What the two sides of the mesh rows share: the command line and the tally."""

from __future__ import annotations

import argparse
import json
import statistics
import time

WARM_UP = 0.3


def arguments() -> argparse.Namespace:
    cli = argparse.ArgumentParser()
    cli.add_argument("role", choices=["server", "client"])
    cli.add_argument("port", type=int)
    cli.add_argument("--how", default="request", choices=["request", "send", "fanout", "direct"])
    cli.add_argument("--topology", default="mesh", choices=["mesh", "client-server"])
    cli.add_argument("--codec", default="json", choices=["json", "msgpack", "protobuf", "raw"])
    cli.add_argument("--size", type=int, default=1024)
    cli.add_argument("--in-flight", type=int, default=1)
    cli.add_argument("--rate", type=float, help="start requests on a schedule, this many a second")
    cli.add_argument("--seconds", type=float, default=3)
    cli.add_argument("--keys", help="encrypt; the folder of the TLS files for gRPC")
    return cli.parse_args()


class Tally:
    """Counts what ends between the warm-up and the end of the run."""

    def __init__(self, seconds: float) -> None:
        print("calling")
        self.opened = time.perf_counter()
        self.begins = self.opened + WARM_UP
        self.ends = self.begins + seconds
        self._latencies: list[float] = []

    def done(self, began: float) -> bool:
        """Record one call. False once the run is over."""
        now = time.perf_counter()
        if self.begins < now < self.ends:
            self._latencies.append(now - began)
        return now < self.ends

    def report(self) -> None:
        cuts = statistics.quantiles(self._latencies, n=100, method="inclusive")
        rate = len(self._latencies) / (self.ends - self.begins)
        print(json.dumps({"throughput": rate, "p50": cuts[49], "p99": cuts[98]}))

    def schedule(self, rate: float) -> list[float]:
        """When each request is due. Latency counts from then, so falling behind shows."""
        return [self.opened + n / rate for n in range(int((self.ends - self.opened) * rate))]


def report_delivered(count: int, seconds: float) -> None:
    print(json.dumps({"throughput": count / seconds}))
