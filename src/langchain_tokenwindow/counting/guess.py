"""A count that remembers how much of it is guesswork."""

from typing import Self


class Guess(int):
    """Tokens that cannot be known offline. Like NaN it survives addition, so a total tells."""

    doubt: int
    """How many of the tokens were guessed."""

    def __new__(cls, tokens: int, doubt: int | None = None) -> Self:
        self = super().__new__(cls, tokens)
        self.doubt = int(tokens) if doubt is None else doubt
        return self

    def __add__(self, other: int) -> "Guess":
        if not isinstance(other, int):
            return NotImplemented
        return Guess(int(self) + int(other), self.doubt + doubt(other))

    __radd__ = __add__


def doubt(tokens: int) -> int:
    return tokens.doubt if isinstance(tokens, Guess) else 0
