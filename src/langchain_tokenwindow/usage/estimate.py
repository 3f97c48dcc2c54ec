"""Counts the side of a call that the provider did not report."""

from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, Generation

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.usage.billing import PricedRequest
from langchain_tokenwindow.usage.stream import Stream

_STRIDE = 64  # How many pieces a running count may tokenise again.


class Estimator:
    """Counts for one call. The rules are all the counter's.

    Args:
        counter: The counter of the model that answered, whichever was asked for.
        request: What was asked for.
        responses: Whether the call went to OpenAI's Responses API; `None` if nothing says.
    """

    def __init__(
        self, counter: TokenCounter, request: PricedRequest, responses: bool | None
    ) -> None:
        params = {**request.params, "model": None, "use_responses_api": responses}
        self.counter = counter.for_call(None, params)
        self._count = self.counter.text
        self._request, self._responses = request, responses
        self._counted = (0, 0)
        """How many pieces of a stream need no counting again, and their tokens."""

    @cached_property
    def prompt(self) -> int:
        """The request, with its tools and schema."""
        if isinstance(prompt := self._request.prompt, str):
            return self._count(prompt)
        return self.counter.total(prompt) if prompt else 0

    def whole(self, generation: Generation) -> int:
        """A reply that was not streamed."""
        if isinstance(generation, ChatGeneration) and isinstance(generation.message, AIMessage):
            return self.counter.reply(generation.message)
        return self._count(generation.text)

    def streamed(self, stream: Stream, *, complete: bool) -> int:
        """A streamed reply, to its end or as far as it came."""
        if isinstance(self._request.prompt, str):
            return self._count("".join(stream.text))  # A text completion has no message around it.
        if (self._request.params.get("n") or 1) > 1:
            # LangChain mixes the chunks of several choices, and joining them would scramble words.
            return sum(map(self._count, stream.pieces))
        # A reply that was cut off has no closing tokens, like one that ran into its length limit.
        message = stream.message(stream.metadata if complete else {"finish_reason": "length"})
        # The Responses API shows a summary of the reasoning, and not the text that was billed.
        thinking = 0 if self._responses else self._count("".join(stream.thinking))
        if stream.text or stream.calls or stream.refusal:
            return thinking + self.counter.reply(message)
        if stream.metadata.get("normalized_finish_reason") == "refusal":
            # ChatOpenAI drops a streamed refusal's text, and OpenAI sends a token to a chunk.
            return stream.blanks + self.counter.reply(message)
        return thinking

    def so_far(self, stream: Stream) -> int:
        """A running count, in time that does not grow with the reply however often it is read."""
        pieces, (start, tokens) = stream.pieces, self._counted
        if (end := len(pieces)) - start > _STRIDE:
            # Stop at a space, which no token spans, unless the script has none.
            spaces = (at for at in range(end - 1, end - _STRIDE, -1) if pieces[at][0] == " ")
            cut = next(spaces, end)
            start, tokens = self._counted = (cut, tokens + self._count("".join(pieces[start:cut])))
        return tokens + self._count("".join(pieces[start:end]))
