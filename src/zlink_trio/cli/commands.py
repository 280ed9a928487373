"""Reads the command line. Each command imports only what it needs, so that ``--help`` is quick."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from zlink_trio.cli.console import CommandError, complain
from zlink_trio.contracts import ConfigurationError, FrameworkError
from zlink_trio.contracts.errors import sole_cause

if TYPE_CHECKING:
    from zlink_trio.locations import LocationStore


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see {self.prog} --help")
        raise SystemExit(2)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not fit the locale.
    args = _parser().parse_args(arguments)
    try:
        code: int = args.run(args)
        sys.stdout.flush()
    except BaseException as caught:
        return _report(sole_cause(caught))
    return code


def _report(error: BaseException) -> int:
    match error:
        case KeyboardInterrupt():
            complain("interrupted")
            return 130
        case BrokenPipeError():
            # The reader has had enough, as with `| head`. Python would flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        case ConfigurationError():
            complain("; ".join(error.problems))
        case OSError(filename=str() | Path() as path):
            complain(f"{path}: {error.strerror}")
        case CommandError() | FrameworkError() | OSError():
            complain(error)
        case _:
            raise error
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="zlink-trio", description="Try zlink-trio, and look after a cluster.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="serve the demo on this machine")
    demo.add_argument("--port", type=_port, default=8080, help="default 8080; 0 picks a free one")
    demo.set_defaults(run=_demo)

    on_store = _Parser(add_help=False)
    on_store.add_argument(
        "--store",
        metavar="URL",
        default=os.environ.get("ZLINK_STORE"),
        required=not os.environ.get("ZLINK_STORE"),
        help="sqlite:///file or redis://host:port (default: $ZLINK_STORE)",
    )

    status = commands.add_parser(
        "status", parents=[on_store], help="list a cluster's nodes, leases and objects"
    )
    status.add_argument("--json", action="store_true", help="print JSON instead of tables")
    status.set_defaults(run=_status)

    export = commands.add_parser(
        "export", parents=[on_store], help="copy durable and parked objects to a file"
    )
    export.add_argument("file", type=Path, metavar="FILE")
    export.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    export.set_defaults(run=_export)

    load = commands.add_parser("import", parents=[on_store], help="copy an export into a store")
    load.add_argument("file", type=Path, metavar="FILE")
    existing = load.add_mutually_exclusive_group()
    existing.add_argument(
        "--skip-existing", action="store_true", help="keep the objects that the store has"
    )
    existing.add_argument(
        "--overwrite", action="store_true", help="replace those objects, unless one is live"
    )
    load.set_defaults(run=_import)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("zlink-trio", version("zlink-trio"))
        parser.exit()


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def _store(url: str, *, create: bool = False) -> LocationStore:
    from zlink_trio.locations import MemoryStore, store_from_url

    store = store_from_url(url, create=create)
    if isinstance(store, MemoryStore):
        raise CommandError("a memory store exists only inside its process: name SQLite or Redis")
    return store


def _demo(args: argparse.Namespace) -> int:
    from zlink_trio.demo import run

    return run(args.port)


def _status(args: argparse.Namespace) -> int:
    import trio

    from zlink_trio.cli import status

    cluster = trio.run(status.survey, _store(args.store))
    print(status.as_json(cluster) if args.json else status.as_tables(cluster))
    return 0


def _export(args: argparse.Namespace) -> int:
    import trio

    from zlink_trio.cli.exporting import export

    trio.run(export, _store(args.store), args.file, args.overwrite)
    return 0


def _import(args: argparse.Namespace) -> int:
    import trio

    from zlink_trio.cli.importing import Importer

    store = _store(args.store, create=True)
    importer = Importer(store, skip_existing=args.skip_existing, overwrite=args.overwrite)
    trio.run(importer.run, args.file)
    return 0
