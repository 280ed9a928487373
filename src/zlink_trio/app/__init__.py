"""``App`` and ``Options``: the composition root."""

from zlink_trio.app.app import App
from zlink_trio.app.options import Options

__all__ = ["App", "Options"]
