"""Tic-tac-toe itself, with no framework in it but the error that refuses a move."""

from typing import Final

import attrs

import zlink_trio as zl
from zlink_trio.demo.messages import Mark

OTHER: Final[dict[Mark, Mark]] = {"X": "O", "O": "X"}
LINES: Final = (
    *([row, row + 1, row + 2] for row in (0, 3, 6)),
    *([column, column + 3, column + 6] for column in (0, 1, 2)),
    [0, 4, 8],
    [2, 4, 6],
)


@attrs.define
class Round:
    """``turn`` is ``None`` before it starts and once it is over."""

    turn: Mark | None = None
    board: list[Mark | None] = attrs.Factory(lambda: [None] * 9)
    winner: Mark | None = None
    line: list[int] = attrs.Factory(list)

    def place(self, mark: Mark, cell: int) -> None:
        if mark != self.turn:
            raise zl.Rejected("It is not your turn.")
        if self.board[cell]:
            raise zl.Rejected("That cell is taken.")
        self.board[cell] = mark
        self.turn = None if all(self.board) else OTHER[mark]
        for line in LINES:
            if all(self.board[each] == mark for each in line):
                self.turn, self.winner, self.line = None, mark, list(line)

    def forfeit(self) -> None:
        """Whoever's turn it is loses."""
        if self.turn:
            self.winner = OTHER[self.turn]
            self.turn = None
