"""A chat backend: list, send, stop, regenerate, edit and delete, with a context meter.

    pip install fastapi uvicorn
    uvicorn server:app --app-dir examples --workers 2

    curl -N localhost:8000/conversations/trip/messages -H 'X-User: ana' --json '{"text": "Hi"}'

It needs no key: a scripted model answers unless OPENAI_API_KEY is set. CHAT_STORE is the
database's URL. Replies are server-sent events, and closing the connection stops one.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Query
from fastapi.responses import StreamingResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from langchain_tokenwindow import ContextBudgetError, Page, RunnableWithMemory, TokenWindow


class ScriptedModel(BaseChatModel):
    """Stands in for gpt-4o-mini. It says how much it was sent, and repeats the question."""

    model_name: str = "gpt-4o-mini"

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _reply(self, messages: list[BaseMessage]) -> str:
        return f"I see {len(messages)} messages. You said: {messages[-1].text}"

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=AIMessage(self._reply(messages)))])

    async def _astream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for index, word in enumerate(self._reply(messages).split(" ")):
            text = f" {word}" if index else word
            yield ChatGenerationChunk(message=AIMessageChunk(content=text))
            await asyncio.sleep(0.02)


llm = ChatOpenAI(model="gpt-4o-mini") if os.environ.get("OPENAI_API_KEY") else ScriptedModel()
prompt = ChatPromptTemplate(
    [("system", "You are helpful."), ("placeholder", "{history}"), ("human", "{text}")]
)
chat = RunnableWithMemory(
    prompt | llm,
    TokenWindow(llm, max_input_tokens=4000),
    store=os.environ.get("CHAT_STORE", "sqlite:///chat.db"),
)
store = chat.store
app = FastAPI()


class Question(BaseModel):
    text: str = Field(min_length=1)
    timezone: str = "UTC"


async def signed_in(x_user: Annotated[str, Header(min_length=1, max_length=200)]) -> str:
    """Put your own sign-in here. This one believes whatever the header says."""
    return x_user


User = Annotated[str, Depends(signed_in)]


async def read_own(name: str, user: str, start: int = 0, stop: int | None = None) -> Page:
    """Read a conversation of the user's. A store's methods do not check who is asking."""
    page = await store.aread(name, start, stop)
    if page.owner != user:
        raise HTTPException(404, "No such conversation.")
    return page


async def question_at(name: str, user: str, position: int) -> str:
    """The text of the user's message at a position."""
    page = await read_own(name, user, position, position + 1)
    if position < 0 or [message.type for message in page.messages] != ["human"]:
        raise HTTPException(404, "No such question.")
    return page.messages[0].text


def meter(message: BaseMessage) -> dict[str, Any] | None:
    """How full the context was for a reply, from its receipt."""
    receipt = message.response_metadata.get("tokenwindow") if message.type != "human" else None
    return receipt and {key: receipt[key] for key in ("tokens", "budget", "exact", "dropped")}


def event(kind: str, data: object) -> str:
    return f"event: {kind}\ndata: {json.dumps(data)}\n\n"


async def answer(
    name: str, user: str, question: Question, rewind_to: int | None = None
) -> StreamingResponse:
    """Run a turn. Its first chunk is awaited here, so that a refusal gets a status of its own."""
    turn = {"session_id": name, "owner": user, "timezone": question.timezone}
    config: RunnableConfig = {"configurable": {**turn, "rewind_to": rewind_to}}
    stream: Any = chat.astream({"text": question.text}, config)
    try:
        first = await anext(stream)
    except PermissionError:
        raise HTTPException(404, "No such conversation.") from None
    except ContextBudgetError:
        raise HTTPException(413, "That message is too long.") from None
    except ValueError as error:
        raise HTTPException(422, str(error)) from None

    async def events() -> AsyncIterator[str]:
        async with aclosing(stream):
            yield event("meter", meter(first)) + event("text", first.text)
            try:
                async for chunk in stream:
                    yield event("text", chunk.text)
            except Exception:
                yield event("error", "The reply was cut off.")
                raise
        yield event("done", None)  # The turn is saved by now, so any worker can take the next.

    return StreamingResponse(events(), media_type="text/event-stream")


@app.get("/conversations")
async def list_conversations(user: User, offset: Annotated[int, Query(ge=0)] = 0) -> list[Any]:
    found = await store.aconversations(owner=user, limit=50, offset=offset)
    return [{"name": c.session_id, "title": c.title, "updated_at": c.updated_at} for c in found]


@app.get("/conversations/{name}/messages")
async def list_messages(name: str, user: User, start: int = -50) -> list[Any]:
    page = await read_own(name, user, start)
    return [
        {
            "position": position,
            "role": message.type,
            "text": message.text,
            "time": time,
            "interrupted": message.response_metadata.get("interrupted", False),
            "meter": meter(message),
        }
        for position, (message, time) in enumerate(
            zip(page.messages, page.times, strict=True), page.start
        )
    ]


@app.post("/conversations/{name}/messages")
async def send(name: str, question: Question, user: User) -> StreamingResponse:
    is_new = not (await store.aread(name, 0, 0)).length
    response = await answer(name, user, question)
    if is_new:  # Only now is it known to be this user's.
        await store.aupdate(name, title=question.text[:60])
    return response


@app.put("/conversations/{name}/messages/{position}")
async def edit(name: str, position: int, question: Question, user: User) -> StreamingResponse:
    await question_at(name, user, position)
    return await answer(name, user, question, rewind_to=position)


@app.post("/conversations/{name}/messages/{position}/regenerate")
async def regenerate(name: str, position: int, user: User, timezone: str = "UTC") -> Any:
    text = await question_at(name, user, position)
    return await answer(name, user, Question(text=text, timezone=timezone), rewind_to=position)


@app.delete("/conversations/{name}/messages/{position}", status_code=204)
async def delete_turn(name: str, position: int, user: User) -> None:
    await question_at(name, user, position)
    await store.adelete_turn(name, position)


@app.delete("/conversations/{name}", status_code=204)
async def delete_conversation(name: str, user: User) -> None:
    await read_own(name, user, 0, 0)
    await chat.history(name, owner=user).aclear()
