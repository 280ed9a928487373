"""Rules for the whole suite. Every module of ``tests/support`` may define fixtures."""

import os
import pkgutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    f"tests.support.{module.name}"
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("support"))])
]
# One support module may import another before pytest has loaded that one as a plugin.
pytest.register_assert_rewrite(*pytest_plugins)

settings.register_profile(
    "zlink",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("zlink")


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"CI runs every test, but this one was skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # A lone surrogate in captured output, as tests of bad input log, would crash an xdist worker.
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
