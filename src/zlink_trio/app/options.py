"""Every feature's settings in one object."""

from typing import final

from zlink_trio.streams.options import StreamOptions


@final
class Options(StreamOptions):
    """What ``app.add_zlink_framework`` hands to the application to declare its host."""
