"""`window.documents()`, and the error that leads to it."""

import pickle
from operator import itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough

from langchain_tokenwindow import ContextBudgetError, RunnableWithMemory, TokenWindow
from tests.support.billing import tokens
from tests.support.chats import MODEL, prose, session

WINDOW = TokenWindow(MODEL, max_input_tokens=1000)
IN_SYSTEM = [("system", "Use: {context}"), ("placeholder", "{history}"), ("human", "{question}")]
IN_QUESTION = [("placeholder", "{history}"), ("human", "{context}\n\n{question}")]
AS_TEXT = [("human", "{context}\n\n{history}\n\n{question}")]


def ranked(*lengths):
    return [Document(prose(n, rank), metadata={"rank": rank}) for rank, n in enumerate(lengths)]


def joined(documents):
    return "\n\n".join(document.page_content for document in documents)


def rag(server, window, context, template=IN_SYSTEM, between=None):
    prompt = ChatPromptTemplate(template)
    prompt = prompt | between if between else prompt
    chain = RunnablePassthrough.assign(context=itemgetter("question") | context)
    return RunnableWithMemory(chain | prompt | server.openai(), window)


async def test_the_best_that_fit_are_kept_in_order_however_it_is_run():
    found = ranked(600, 200, 200, 200, 50)
    step = RunnableLambda(lambda _: found) | WINDOW.documents()
    streamed = [chunk async for chunk in step.astream("q")]
    results = [step.invoke("q"), await step.ainvoke("q"), *step.stream("q"), *streamed]
    assert results == [[found[1], found[2], found[4]]] * 4


@given(st.lists(st.integers(0, 700), max_size=8), st.floats(0.01, 1))
def test_what_is_kept_is_within_its_share_and_never_nothing(lengths, share):
    kept = WINDOW.documents(share).invoke(ranked(*lengths))
    ranks = [document.metadata["rank"] for document in kept]
    assert tokens(joined(kept)) <= 1000 * share and ranks == sorted(ranks)
    assert bool(kept) == any(lengths)


@pytest.mark.parametrize(
    ("piece", "end"),
    [
        ("It costs 3.5 euros a day. ", "day."),
        ('He said "stop here." ', 'here."'),
        ("今日は晴れです。", "です。"),
        ("name,price and tax\n", "tax"),
        ("river ", "river"),
        ("字", "字"),
    ],
)
def test_if_none_fits_whole_a_copy_of_the_best_is_clipped_at_a_sentence(piece, end):
    best = Document(piece * 5000, metadata={"page": 3}, id="best")
    (kept,) = WINDOW.documents().invoke([Document(" "), best, *ranked(900)])
    assert kept.page_content.endswith(end) and 480 < tokens(kept.page_content) <= 500
    assert best.page_content == piece * 5000 and best.page_content.startswith(kept.page_content)
    assert (kept.metadata, kept.id) == ({"page": 3}, "best")


def test_mistakes_are_named():
    for share in (0, 1.5, True, "half"):
        with pytest.raises(ValueError, match="share must be"):
            WINDOW.documents(share)
    with pytest.raises(ValueError, match=r"TokenWindow\(llm\)"):
        TokenWindow().documents()
    with pytest.raises(TypeError, match="tuple"):
        WINDOW.documents().invoke([(Document("With its score."), 0.9)])
    with pytest.raises(TypeError, match="takes Documents, not NoneType"):
        WINDOW.documents().invoke(None)


def test_a_lone_document_counts_as_a_list_of_one():
    assert WINDOW.documents().invoke(Document("Alone.")) == [Document("Alone.")]


@pytest.mark.parametrize("limit", [{"max_input_tokens": 2000}, {"context_window": 2600}])
def test_a_window_with_no_model_leaves_room_for_history(server, limit):
    window = TokenWindow(**limit)
    chat = rag(server, window, (lambda _: ranked(*[100] * 50)) | window.documents() | joined)
    for question in ("My name is Ana.", "And?", "Who am I?"):
        chat.invoke({"question": question}, session())
    assert "Ana" in server.calls[-1].text and 500 < server.calls[-1].prompt_tokens < 1100
    assert chat.history("ana").messages[0].text == "My name is Ana."


@pytest.mark.parametrize("between", [None, lambda value: value])
@pytest.mark.parametrize("template", [IN_SYSTEM, IN_QUESTION, AS_TEXT])
async def test_the_error_names_the_variable_and_the_way_out(server, template, between):
    chat = rag(server, WINDOW, RunnableLambda(lambda _: prose(3000)), template, between)
    way_out = r"variable 'context'.*window\.documents\(\)"
    with pytest.raises(ContextBudgetError, match=way_out) as raised:
        chat.invoke({"question": "Why?"}, session())
    with pytest.raises(ContextBudgetError, match=way_out):
        await anext(chat.astream({"question": "Why?"}, session()))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert not server.calls and not chat.history("ana").messages


@pytest.mark.parametrize(("system", "question"), [(3000, 5), (5, 3000)])
def test_a_variable_is_not_blamed_for_a_long_prompt_or_question(server, system, question):
    template = [("system", prose(system) + "{context}"), *IN_SYSTEM[1:]]
    chat = rag(server, WINDOW, RunnableLambda(lambda _: prose(50)), template)
    with pytest.raises(ContextBudgetError, match="Shorten the") as raised:
        chat.invoke({"question": prose(question)}, session())
    assert raised.value.variable is None
