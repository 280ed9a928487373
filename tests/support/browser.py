"""Headless Chromium, driven from a plain (not async) test against a server in another process.

From a trio test, run the browser's part in a thread: ``await in_browser(script)``.
"""

import contextlib
import shutil

import pytest
import trio

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")


def require_chromium():
    """The path of Chromium. Without it or playwright, the test is skipped."""
    pytest.importorskip("playwright.sync_api", reason="browser tests need playwright")
    return next(filter(None, map(shutil.which, _PROGRAMS)), None) or pytest.skip(
        "browser tests need Chromium on PATH"
    )


class Browser:
    """Opens pages, and remembers every uncaught error and dialog on them in ``faults``."""

    def __init__(self, chromium):
        self._chromium = chromium
        self.faults = []

    def open(self, url, *, beside=None, **options):
        """A Playwright page in a fresh profile made with ``options``, or a tab ``beside`` one."""
        profile = beside.context if beside else self._chromium.new_context(**options)
        page = profile.new_page()
        page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error}"))
        page.on("dialog", self._dismiss)
        page.goto(url)
        return page

    def _dismiss(self, dialog):
        self.faults.append(f"dialog: {dialog.message}")
        dialog.dismiss()


@contextlib.contextmanager
def open_browser():
    """Gives a ``Browser``, and fails if a page had a fault. Skips the test without Chromium."""
    program = require_chromium()
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        with contextlib.closing(chromium):
            browser = Browser(chromium)
            yield browser
            assert browser.faults == []


async def in_browser(script):
    """Run ``script(browser)`` in a thread, while this loop goes on serving. Returns its result."""
    require_chromium()

    def drive():
        with open_browser() as browser:
            return script(browser)

    return await trio.to_thread.run_sync(drive)
