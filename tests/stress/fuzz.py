"""Runs each target under atheris for a bounded time. A fault's input is saved and named."""

import argparse
import inspect
import logging
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

import atheris
import trio
import trio.testing

NAMES = ["frames", "websocket_frames", "http", "sessions", "links", "tampering"]


def in_a_loop_of_its_own(target):
    """libFuzzer keeps the main thread, so the hosts live in another."""
    inputs, outcomes = queue.SimpleQueue(), queue.SimpleQueue()

    async def serve():
        async with target() as check:
            while True:
                await check(inputs.get())
                outcomes.put(None)

    def run():
        try:
            trio.run(serve, clock=trio.testing.MockClock())
        except BaseException as error:
            outcomes.put(error)

    def check(data):
        inputs.put(data)
        if error := outcomes.get():
            raise error

    threading.Thread(target=run, daemon=True).start()
    return check


def fuzz(name, seconds, folder):
    with atheris.instrument_imports(include=["zlink_trio", "h11"]):
        from tests.stress import targets

    logging.getLogger().addHandler(logging.NullHandler())
    target = getattr(targets, name)
    (corpus := folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(targets.SEEDS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-max_len=2048", "-timeout=30", "-rss_limit_mb=1024"]
    flags += [f"-artifact_prefix={folder}{os.sep}{name}-", "-verbosity=0", "-print_final_stats=1"]
    hosted = inspect.isasyncgenfunction(inspect.unwrap(target))
    atheris.Setup([name, *flags, str(corpus)], in_a_loop_of_its_own(target) if hosted else target)
    atheris.Fuzz()


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    cli.add_argument("--seconds", type=int, default=60, help="for each target")
    cli.add_argument("--corpus", type=Path, default=Path(".nox/corpus"))
    args = cli.parse_args()
    if len(args.only) == 1:
        return fuzz(args.only[0], args.seconds, args.corpus)
    failed = []
    for name in args.only:  # libFuzzer ends its process.
        print(f"fuzzing {name}", flush=True)
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", name]
        if subprocess.run(command, check=False).returncode:
            failed.append(name)
    return f"FAILED: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
