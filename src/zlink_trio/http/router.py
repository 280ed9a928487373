"""Finds a request's route in time that does not grow with the number of routes."""

from __future__ import annotations

from typing import NoReturn

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import shortened
from zlink_trio.contracts import ConfigurationError, NotFound, ProtocolError
from zlink_trio.http.errors import HttpError
from zlink_trio.http.request import HttpRequest, decoded
from zlink_trio.http.routes import Route, split_template


class _Node:
    __slots__ = ("literals", "placeholder", "route")

    def __init__(self) -> None:
        self.literals: dict[str, _Node] = {}
        self.placeholder: _Node | None = None
        self.route: Route | None = None

    def find(self, segments: list[str], values: list[str]) -> Route | None:
        """A literal beats a placeholder, unless it leads nowhere. Appends to ``values``."""
        node = self
        depth = 0
        for segment in segments:
            depth += 1
            if segment in node.literals:
                if node.placeholder is None:
                    node = node.literals[segment]
                    continue
                taken = len(values)
                if route := node.literals[segment].find(segments[depth:], values):
                    return route
                del values[taken:]
            if node.placeholder is None or not segment:
                return None
            node = node.placeholder
            values.append(segment)
        return node.route


class Router:
    def __init__(self, codecs: Codecs) -> None:
        self._trees: dict[str, _Node] = {}
        self.unmatched = Route(codecs, self._refuse)

    def add(self, route: Route) -> None:
        assert route.template is not None
        node = self._trees.setdefault(route.method, _Node())
        if route.method == "GET":
            self._trees["HEAD"] = node
        for segment in split_template(route.template)[0]:
            if segment is None:
                node.placeholder = node.placeholder or _Node()
                node = node.placeholder
            else:
                node = node.literals.setdefault(segment, _Node())
        if node.route is not None:
            raise ConfigurationError(
                f"{route.name} and {node.route.name} ({node.route.template}) both take this "
                "route; remove one or change its path"
            )
        node.route = route

    def find(self, request: HttpRequest) -> Route:
        """Also gives the request its route values."""
        path = request._path
        try:
            segments = _segments(path) if "%" in path else path.split("/")
            tree = self._trees[request.method]
        except (KeyError, ProtocolError):
            return self.unmatched
        values: list[str] = []
        if (route := tree.find(segments, values)) is None:
            return self.unmatched
        request._names = route.names
        request._values = values
        return route

    def _refuse(self, message: None, request: HttpRequest, scope: object) -> NoReturn:
        segments = _segments(request._path)
        allowed = [method for method, tree in self._trees.items() if tree.find(segments, [])]
        path = shortened(request._path, 200)
        if not allowed:
            raise NotFound(f"no route matches {path}")
        listed = ", ".join(sorted(allowed))
        raise HttpError(405, f"{path} takes only {listed}", headers={"Allow": listed})


def _segments(path: str) -> list[str]:
    """Split first and decode afterwards, so that ``%2F`` stays inside its segment."""
    return [decoded(segment, "path") for segment in path.split("/")]
