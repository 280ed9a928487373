"""Every feature's settings in one object."""

import difflib
from typing import final

from zlink_trio.app import cluster_page
from zlink_trio.hosting.host import Host
from zlink_trio.streams.options import StreamOptions


@final
class Options(StreamOptions):
    """What ``app.add_zlink_framework`` hands to the application to declare its host."""

    def _install(self, host: Host) -> None:
        cluster_page.install(self)
        super()._install(host)

    def _report_unknown_settings(self) -> None:
        """A misspelt ``options.setting = value`` would otherwise do nothing, silently."""
        known = [name for name in vars(Options()) if not name.startswith("_")]
        for name in vars(self):
            if not name.startswith("_") and name not in known:
                choices = difflib.get_close_matches(name, known, n=1) or known
                self._problems.add(f"options.{name} is no setting; use {' or '.join(choices)}")
