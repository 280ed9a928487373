"""What the sessions of one server share."""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING

import attrs

from zlink_trio.http.bodies import Uploads
from zlink_trio.http.heads import Parser
from zlink_trio.http.limits import Limits
from zlink_trio.http.middleware import Pipeline
from zlink_trio.http.observing import Observer
from zlink_trio.http.proxies import IpNetwork
from zlink_trio.http.rendering import DateLine
from zlink_trio.http.router import Router
from zlink_trio.net.alarms import Alarms

if TYPE_CHECKING:
    from zlink_trio.http.session import Session


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Site:
    alarms: Alarms
    limits: Limits
    parse: Parser
    router: Router
    pipeline: Pipeline | None
    observer: Observer
    proxies: Sequence[IpNetwork]
    uploads: Uploads
    date: DateLine = attrs.Factory(DateLine)
    # Each request starts from a copy, so what one sets never reaches the next.
    variables: contextvars.Context = attrs.Factory(contextvars.copy_context)
    idle: OrderedDict[Session, None] = attrs.Factory(OrderedDict)  # Longest idle first.
    draining: bool = False
    reads_end: float = inf  # While draining, when requests that are still arriving are given up.
