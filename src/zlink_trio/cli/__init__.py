"""The ``zlink-trio`` command."""

from zlink_trio.cli.commands import main

__all__ = ["main"]
