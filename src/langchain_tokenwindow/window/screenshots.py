"""The room for pictures in tool results. They are dear and soon stale, so they go before text."""

from itertools import chain, islice, pairwise

from langchain_tokenwindow.window.cuts import block_cut
from langchain_tokenwindow.window.sizes import Sizes

_LEAST_SHARE, _MOST_SHARE = 8, 4  # They get between an eighth and a quarter of the room.
_RECENT_UNITS = 8


def picture_room(history: Sizes, rounds: Sizes, room: int) -> int:
    """The tokens of `room` that pictures keep while text is cut. The newest round keeps all."""
    runs = [*islice(history.runs(), 1), *islice(rounds.runs(), 1)]
    if not any(run.pictures[-1] for run in runs):
        return 0
    sizes = [b - a for run in runs for a, b in pairwise(run.pictures)]
    # Going by the last few, and not the newest alone, keeps the cut still between screenshots.
    usual = min(max(sizes[-_RECENT_UNITS:]), room // _MOST_SHARE)
    newest = sizes[-1] if rounds.span else 0
    return max(newest, usual, room // _LEAST_SHARE)


def pictures_from(history: Sizes, rounds: Sizes, cut: int, room: int, block: int) -> int:
    """The position from which results keep their pictures, or 0 if all after the cut do.

    Args:
        history: The earlier turns.
        rounds: The current turn's rounds.
        cut: The position from which messages are kept.
        room: The tokens for pictures.
        block: The tokens of pictures that go at one time, so that the prefix holds still.
    """
    for run in chain(rounds.runs(), history.runs()):
        if run.pictures[-1] > max(room, 0):
            return min(run.starts[block_cut(run.pictures, room, block)], rounds.newest())
        if run.starts[0] <= cut:
            break
        room -= run.pictures[-1]
    return 0
