"""The project's checks. ``scripts/test`` runs the default sessions in one environment."""

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"


@nox.session
def lint(session: nox.Session) -> None:
    session.install("--editable", ".[dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    session.install("--editable", ".[dev]")
    session.run("mypy", "src", "docs/examples")


@nox.session
def tests(session: nox.Session) -> None:
    session.install("--editable", ".[dev]")
    session.run("pytest", "-q", "--numprocesses=2", "--dist=worksteal", *session.posargs)


@nox.session(reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """Run the tests with the oldest runtime dependencies that pyproject.toml allows."""
    session.install("uv")
    pins = str(Path(session.create_tmp(), "pins.txt"))
    extras = ("fast", "msgpack", "protobuf", "redis", "prometheus", "http-client")
    flags = ["--resolution=lowest-direct", "--no-deps", *(f"--extra={name}" for name in extras)]
    flags.append("--no-emit-package=websockets")  # The tests' own client needs a newer one.
    session.run("uv", "pip", "compile", "pyproject.toml", *flags, "--output-file", pins)
    session.run("uv", "pip", "install", "--editable", ".[dev]", "--constraint", pins)
    session.run("pytest", "-q", "--numprocesses=2", "--dist=worksteal", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Install the peers and compare with them. Needs Linux, wrk and npm."""
    if missing := [tool for tool in ("taskset", "wrk", "npm") if not shutil.which(tool)]:
        session.error(f"the benchmarks need {', '.join(missing)} on PATH")
    session.install("--editable", ".[bench]")
    for package in Path("benchmarks").glob("*/package.json"):
        with session.chdir(package.parent):
            session.run_install("npm", "install", "--no-package-lock", "--silent", external=True)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Ten minutes of mixed load on three nodes. Needs Linux and redis-server."""
    session.install("--editable", ".[dev]")
    session.run("python", "-m", "tests.stress.soak", *session.posargs)


@nox.session
def partition(session: nox.Session) -> None:
    """Cut nodes off from each other and from Redis. Needs root, iproute2 and redis-server."""
    session.install("--editable", ".[dev]")
    session.run("python", "-m", "tests.stress.partition", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the decoders, the HTTP layer and the mesh for a minute each."""
    session.install("--editable", ".[dev]", "atheris")
    session.run("python", "-m", "tests.stress.fuzz", *session.posargs)
