"""Tic-tac-toe on two nodes: what ``zlink-trio demo`` runs, and a model application."""

from zlink_trio.demo.main import run

__all__ = ["run"]
