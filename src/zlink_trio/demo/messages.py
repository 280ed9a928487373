"""Everything that travels: between the page and the server, and between the two nodes."""

from typing import Any, Literal, TypeAlias

import attrs
from attrs import validators

import zlink_trio as zl

Mark: TypeAlias = Literal["X", "O"]
Phase: TypeAlias = Literal["waiting", "playing", "over", "closed"]

camel = zl.packet(naming="camel")


def _text(longest: int) -> Any:
    return attrs.field(
        validator=validators.and_(validators.min_len(1), validators.max_len(longest))
    )


@camel
@attrs.frozen
class CreateGame:
    game_name: str = _text(60)


@camel
@attrs.frozen
class GameCreated:
    room_id: str
    game_name: str
    play_endpoints: list[str]


@attrs.frozen
class SeatView:
    mark: Mark
    name: str
    wins: int
    online: bool


@camel
@attrs.frozen
class GameView:
    """All that anyone may know of a game. Of two views, the higher ``revision`` is the newer."""

    room_id: str
    revision: int
    name: str
    phase: Phase
    seats: list[SeatView]
    watchers: int
    board: list[Mark | None]
    turn: Mark | None
    turn_seconds: float
    seconds_left: float
    winner: Mark | None
    line: list[int]


@attrs.frozen
class Listing:
    games: list[GameView]


@attrs.frozen
class Entered:
    mark: Mark | None  # A watcher has none.
    game: GameView


@attrs.frozen
class Login(zl.Request[None]):
    """``token`` is a secret that the client makes up. Whoever shows it again is that player."""

    token: str = attrs.field(validator=validators.matches_re("[0-9a-f]{32}"), repr=False)


@attrs.frozen
class Browse(zl.Request[Listing]):
    pass


@camel
@attrs.frozen
class Enter(zl.Request[Entered]):
    room_id: str = _text(60)
    name: str = _text(24)


@attrs.frozen
class Place(zl.Request[None]):
    cell: int = attrs.field(validator=[validators.ge(0), validators.le(8)])


@attrs.frozen
class Rematch(zl.Request[None]):
    pass
