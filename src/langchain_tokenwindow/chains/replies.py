"""Turning whatever a chain returned into the messages to save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.runnables.utils import AddableDict
from pydantic_core import to_json, to_jsonable_python

from langchain_tokenwindow.chains.layout import could_be_said
from langchain_tokenwindow.transcript.blocks import parsed_json
from langchain_tokenwindow.transcript.messages import as_messages, role, whole
from langchain_tokenwindow.window.fitted_model import merged


@dataclass(frozen=True)
class ReplyReader:
    """Finds the reply in a chain's output.

    Attributes:
        key: `output_messages_key`, if the user gave it.
        keep: The other outputs to save with the reply.
    """

    key: str | None
    keep: tuple[str, ...]

    def messages(self, output: Any, reply: AIMessage | None, input: Any) -> list[BaseMessage]:
        """The messages that an output amounts to.

        Args:
            output: What the chain returned.
            reply: What its last model answered, if that could be seen.
            input: What the chain was given, which some chains return along with the reply.

        Raises:
            ValueError: If the output is a dict, and it is not clear which key is the reply.
        """
        if isinstance(output, Mapping):
            output = self._answer_in(output, reply, input if isinstance(input, Mapping) else {})
        if isinstance(output, BaseMessage):
            return [whole(output)]
        if isinstance(output, list) and output and all(isinstance(m, BaseMessage) for m in output):
            return output
        if isinstance(output, str):
            # The model's own message is worth more than its text: it has the usage and the model.
            same = reply is not None and reply.text == output and not reply.tool_calls
            return [whole(reply) if reply and same else AIMessage(str(output))]
        if reply is not None and reply.text and not reply.tool_calls:
            return [whole(reply)]
        return [AIMessage(to_json(output, fallback=str).decode())]

    def stopped(self, output: Any, said: str, input: Any) -> str:
        """The reply in the output of a stream that was stopped, given what its model had `said`.

        Only the model's own words count. So far the output may have nothing but retrieved
        documents, or a graph's state.
        """
        if isinstance(output, AIMessageChunk):
            return output.text
        if isinstance(output, str | AIMessage):
            return _text_of(output) if said else ""
        given = input if isinstance(input, Mapping) else {}
        record = output if isinstance(output, Mapping) else {}
        keys = [self.key] if self.key else [key for key in record if key not in self.keep]
        new = (record[key] for key in keys if key in record and record[key] != given.get(key))
        texts = (text for text in map(_text_of, new) if said.lstrip().startswith(text.strip()))
        return max(texts, key=len, default="") if said else ""

    def kept(self, output: Any, complete: bool) -> dict[str, Any]:
        """The outputs to save with the reply, as JSON values.

        Raises:
            ValueError: If a complete output lacks one.
        """
        outputs = output if isinstance(output, Mapping) else {}
        if complete and (missing := [key for key in self.keep if key not in outputs]):
            raise ValueError(
                f"keep_outputs names {missing[0]!r}, but the chain did not return a dict with it."
            )
        found = {key: outputs[key] for key in self.keep if key in outputs}
        return found and dict(to_jsonable_python(found, fallback=str, bytes_mode="base64"))

    def _answer_in(
        self, output: Mapping[str, Any], reply: AIMessage | None, given: Mapping[str, Any]
    ) -> Any:
        if (key := self.key) is not None:
            if key not in output:
                raise ValueError(f"output_messages_key is {key!r}, but the output has {[*output]}.")
            return output[key]
        if {"raw", "parsed"} <= output.keys():
            return output["raw"] if output["parsed"] is None else output["parsed"]
        if reply is not None and _is_structured(output, reply):
            return dict(output)
        new = (
            k for k in output if k not in self.keep and not (k in given and given[k] == output[k])
        )
        keys = [k for k in new if could_be_said(output[k])]
        if len(keys) > 1 and reply is not None:
            keys = [k for k in keys if getattr(output[k], "text", output[k]) == reply.text] or keys
        if "output" in keys or len(keys) == 1:
            answer = output["output" if "output" in keys else keys[0]]
            return answer if isinstance(answer, str) else as_messages(answer)
        if keys:
            raise ValueError(
                f"It is not clear which of {keys} is the reply. Pass output_messages_key=."
            )
        return dict(output)


def joined(chunks: list[Any], reply: AIMessage | None) -> Any:
    """The output that a stream amounts to, given the last model's reply if that is complete."""
    if all(isinstance(chunk, str) for chunk in chunks):
        # A JSON parser gives the whole of a string so far each time.
        is_parsed = chunks and reply and parsed_json(reply.text) == chunks[-1]
        return chunks[-1] if is_parsed else "".join(chunks)
    if all(isinstance(chunk, AddableDict) for chunk in chunks):
        keys = dict.fromkeys(key for chunk in chunks for key in chunk)
        return {key: joined([c[key] for c in chunks if key in c], reply) for key in keys}
    if all(isinstance(chunk, list) and all(isinstance(i, str) for i in chunk) for chunk in chunks):
        return list(chain.from_iterable(chunks))
    return merged(chunks)  # Parsers of structured output give the whole of it so far each time.


def without_echo(messages: list[BaseMessage], *given: Sequence[BaseMessage]) -> list[BaseMessage]:
    """A graph returns the messages that it was given, followed by its own."""
    for echoed in given:
        said = [(role(m), m.content) for m in messages[: len(echoed)]]
        if echoed and said == [(role(m), m.content) for m in echoed]:
            return messages[len(echoed) :]
    return messages


def _text_of(value: Any) -> str:
    """The text of a string, of a reply, or of the reply that ends a list of messages."""
    if isinstance(value, str):
        return value
    last = value[-1] if isinstance(value, list) and value else value
    return str(last.text) if isinstance(last, AIMessage) else ""


def _is_structured(output: Mapping[str, Any], reply: AIMessage) -> bool:
    """Whether the output is the model's whole answer, parsed, and not a record that holds it."""
    if any(call["args"] == output for call in reply.tool_calls):
        return True
    text = reply.text
    return bool(parsed_json(text[text.find("{") : text.rfind("}") + 1]) == output)
