"""What the host was set up with, for code that wants to look but not touch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from zlink_trio.app.hosted import hosted_name
from zlink_trio.app.options import Options
from zlink_trio.hosting.host import Host


@attrs.frozen
class Registration:
    """``channels`` gives each channel's roles here; ``services`` each service's lifetime."""

    application_version: int
    shutdown_timeout: float
    has_location_store: bool
    meshes: tuple[str, ...]
    channels: Mapping[str, tuple[str, ...]]
    services: Mapping[Any, str]
    hosted_services: tuple[str, ...]


def registration_of(options: Options, host: Host, hosted: Sequence[object]) -> Registration:
    channels: dict[str, tuple[str, ...]] = {}
    for kind, name in host.telemetry.feeds:
        if kind == "socket":
            channel, _, role = name.rpartition(".")
            channels[channel] = (*channels.get(channel, ()), role)
    recipes = options.services()._recipes()
    return Registration(
        options.application_version,
        options.shutdown_timeout,
        options._locations.shared,
        tuple(name for kind, name in host.telemetry.feeds if kind == "mesh"),
        MappingProxyType(channels),
        MappingProxyType({service: recipe.lifetime.value for service, recipe in recipes.items()}),
        tuple(map(hosted_name, hosted)),
    )
