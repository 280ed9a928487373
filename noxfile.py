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
