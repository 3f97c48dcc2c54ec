"""Which strategies run, and how much of the budget is held back for each."""

from collections.abc import Callable, Sequence

from langchain_tokenwindow.strategies.base import Strategy
from langchain_tokenwindow.window.clipping import share_out

# The most of the budget that strategies may hold back. Tool rounds need room to grow into.
# Together they leave more too, or nearly every turn would bring a cut, and with it a summary call.
_SHARE, _SHARE_TOGETHER, _SHARE_WITH_TOOLS = 0.9, 0.55, 0.4


def hold_back(
    strategies: Sequence[Strategy],
    budget: int,
    *,
    evicting: bool,
    owned: bool,
    uses_tools: bool,
    has_tool_work: Callable[[], bool],
) -> list[int]:
    """The allowance of each strategy, which is 0 for one that is not to run.

    Args:
        strategies: The window's.
        budget: The steady budget that allowances are shares of.
        evicting: Whether any message is left out.
        owned: Whether the turn names an owner.
        uses_tools: Whether tool rounds may follow.
        has_tool_work: Tells whether the conversation has used tools. It may read a store.
    """

    def runs(strategy: Strategy) -> bool:
        if strategy.when == "tool work":
            return evicting and has_tool_work()
        return evicting or strategy.when == "always" or (strategy.when == "owned" and owned)

    wanted = [int(strategy.allowance(budget)) if runs(strategy) else 0 for strategy in strategies]
    if not any(wanted):
        return wanted
    share = _SHARE_TOGETHER if len(wanted) - wanted.count(0) > 1 else _SHARE
    return share_out(wanted, int(budget * (_SHARE_WITH_TOOLS if uses_tools else share)))
