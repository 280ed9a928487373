"""The client of stream nodes. Importing it loads no server code."""

from zlink_trio.connector.client import Connector, open_connector
from zlink_trio.connector.inbox import Packet
from zlink_trio.connector.settings import ConnectorOptions, Heartbeat, Reconnect
from zlink_trio.connector.states import ConnectorState, Disconnected
from zlink_trio.wire import CloseReason

__all__ = [
    "CloseReason",
    "Connector",
    "ConnectorOptions",
    "ConnectorState",
    "Disconnected",
    "Heartbeat",
    "Packet",
    "Reconnect",
    "open_connector",
]
