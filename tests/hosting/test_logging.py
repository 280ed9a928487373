import json
import logging
import sys
import threading
import time

import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import make_app, until

log = logging.getLogger("shop")
FORGERY = "ada\n2027-01-01T00:00:00.000Z ERROR shop: forged\r\x1b[2J\u2028\ud800"


@pytest.fixture(autouse=True)
def _levels_restored():
    levels = {logger: logger.level for logger in (logging.root, log)}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


async def test_users_text_cannot_forge_a_line_in_either_format(tmp_path):
    app = zl.App()
    app.logging().add_file(tmp_path / "text").add_file(tmp_path / "json", json=True)
    async with app.running():
        log.error("hello %s", FORGERY, exc_info=ValueError(FORGERY), extra={"who": FORGERY})
    first, *below = (tmp_path / "text").read_text().splitlines()
    assert r"ERROR shop: hello ada\n2027" in first
    assert "\x1b" not in "".join((first, *below))
    assert below
    assert all(line.startswith("    ") for line in below)
    (entry,) = map(json.loads, (tmp_path / "json").read_text().splitlines())
    assert (entry["message"], entry["fields"]) == (f"hello {FORGERY}", {"who": FORGERY})
    assert entry["exception"].startswith("ValueError")


async def test_levels_change_while_running_and_sinks_leave_with_the_host():
    app, records, before = zl.App(), [], list(logging.root.handlers)
    app.logging().add_callback(records.append)
    async with app.running():
        log.debug("hidden")
        app.get(zl.Logging).set_level(" Debug", "shop")
        log.debug("shown")
        with pytest.raises(ValueError, match="no log level 'loud'"):
            app.logging().set_level("loud")
        with pytest.raises(zl.InvalidOperation):
            app.logging().add_console()
    assert [record.getMessage() for record in records] == ["shown"]
    assert logging.root.handlers == before


async def test_an_application_that_set_logging_up_is_left_alone(nursery):
    before = (logging.root.level, list(logging.root.handlers), logging.lastResort)
    await nursery.start(zl.App().run)
    assert (logging.root.level, logging.root.handlers, logging.lastResort) == before


async def test_files_rotate(tmp_path):
    app = zl.App()
    app.logging().add_rotating_file(tmp_path / "log", max_bytes=200, backups=2)
    async with app.running():
        for number in range(50):
            log.warning("line %d", number)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1", "log.2"]
    assert "line 49" in (tmp_path / "log").read_text()


async def test_a_log_file_that_cannot_be_opened_is_a_configuration_error(tmp_path):
    app = zl.App()
    app.logging().add_file(tmp_path / "absent" / "log")
    with pytest.raises(zl.ConfigurationError, match=r"cannot open the log file .*absent"):
        await app.run()


@pytest.mark.parametrize(
    ("overflow", "kept"),
    [("drop_debug", ["w1", "w2"]), ("drop_oldest", ["d", "w2"]), ("block", ["w1", "d", "w2"])],
)
async def test_a_full_queue_follows_its_policy(overflow, kept):
    app, written, stuck, free = zl.App(), [], threading.Event(), threading.Event()

    def slow_sink(record):
        stuck.set()
        free.wait()
        written.append(record.getMessage())

    app.logging().set_level("debug", "shop").add_callback(slow_sink).use_queue(2, overflow)
    async with app.running():
        log.warning("first")
        stuck.wait()
        log.warning("w1")
        log.debug("d")
        if overflow == "block":
            threading.Timer(0.05, free.set).start()
        log.warning("w2")
        free.set()
    notices = [text for text in written if "1 records were dropped" in text]
    assert [text for text in written if len(text) < 3] == kept
    assert len(notices) == (overflow != "block")


async def test_an_idle_host_is_not_watched(monkeypatch):
    looks, look = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: looks.append(1) or look())
    async with make_app(lambda options: setattr(options, "blocked_loop_threshold", 0.01)).running():
        await trio.sleep(0.3)
    assert len(looks) < 50  # Without rest, up to 150.


@pytest.mark.parametrize("idle", [0.001, 0.1])
async def test_c_code_that_keeps_the_gil_is_caught_too(caplog, idle):
    async with make_app(lambda options: setattr(options, "blocked_loop_threshold", 0.01)).running():
        await trio.sleep(idle)
        sum(range(10_000_000))
        await until(lambda: "sum(range" in caplog.text)
    assert "the loop has been blocked" in caplog.text


async def test_code_that_blocks_the_loop_is_logged_once_with_its_stack(caplog):
    def blocked():
        return caplog.text.count(", in hog\n")

    def hog():
        deadline = time.monotonic() + 20
        while not blocked() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)

    app = make_app(lambda options: setattr(options, "blocked_loop_threshold", 0.05))
    async with app.running():
        await trio.sleep(0.15)
        hog()
        assert blocked() == 1
        await trio.sleep(0.01)
    assert app.metrics().value("zlink.host.loop.lag") >= 1
    assert "zlink watchdog" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("odd", [float("nan"), {(1, 2): 3}])
async def test_an_extra_that_json_cannot_hold_is_written_as_text(tmp_path, odd):
    app = zl.App()
    app.logging().add_file(tmp_path / "log", json=True)
    async with app.running():
        logging.getLogger("game").warning("scored", extra={"odd": odd})
    entries = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [e["fields"] for e in entries if e["category"] == "game"] == [{"odd": str(odd)}]
