"""A rolling summary of the evicted past.

`strategy` answers a turn. `jobs` keeps track of the background work that turns wait for, and
`writer` does that work, from `batches`, with the `summariser`, under a `lease`. `summaries` finds
and saves the results.
"""

from langchain_tokenwindow.strategies.summarize.jobs import await_summaries, wait_for_summaries
from langchain_tokenwindow.strategies.summarize.strategy import Summarize

__all__ = ["Summarize", "await_summaries", "wait_for_summaries"]
