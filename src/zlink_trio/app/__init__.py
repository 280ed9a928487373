"""``App`` and ``Options``: the composition root."""

from zlink_trio.app.app import App
from zlink_trio.app.modules import Advanced, Module
from zlink_trio.app.options import Options
from zlink_trio.app.registration import Registration

__all__ = ["Advanced", "App", "Module", "Options", "Registration"]
