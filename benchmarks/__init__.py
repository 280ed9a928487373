"""Benchmarks against peers. Run ``nox -s bench``, or ``python -m benchmarks --help``."""
