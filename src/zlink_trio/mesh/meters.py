"""The instruments of the messages that one surface sends or takes on one mesh."""

from __future__ import annotations

from zlink_trio.contracts import DeadlineExceeded
from zlink_trio.hosting.metrics import Counter
from zlink_trio.hosting.telemetry import Telemetry


def dropped(telemetry: Telemetry, mesh: str, surface: str, kind: str, reason: str) -> Counter:
    labels = {"mesh_name": mesh, "surface": surface, "message_kind": kind, "reason": reason}
    return telemetry.counter("mesh_node.messages.dropped", "{message}", **labels)


class RequestMeters:
    def __init__(self, telemetry: Telemetry, mesh: str, surface: str) -> None:
        labels = {"mesh_name": mesh, "surface": surface}
        self.in_flight = telemetry.up_down("mesh_node.requests.inflight", "{request}", **labels)
        self._timeouts = telemetry.counter("mesh_node.request.timeouts", "{request}", **labels)
        self._durations = {
            outcome: telemetry.histogram("mesh_node.request.duration", outcome=outcome, **labels)
            for outcome in ("succeeded", "failed", "cancelled")
        }

    def record(self, seconds: float, error: BaseException | None) -> None:
        self._timeouts.value += isinstance(error, DeadlineExceeded)
        failed = "failed" if isinstance(error, Exception) else "cancelled"
        self._durations["succeeded" if error is None else failed].record(seconds)
