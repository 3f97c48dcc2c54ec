"""Random edits give the same result on every store as on a plain list."""

import random

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage


def random_turn(choose):
    """A question, up to two tool rounds and a reply. Every message has its own id."""

    def name():
        return f"{choose.getrandbits(64):x}"

    messages = [HumanMessage(name(), id=name())]
    for _ in range(choose.randrange(3)):
        calls = [{"name": "look", "args": {}, "id": name()} for _ in range(choose.randint(1, 2))]
        messages.append(AIMessage("", tool_calls=calls, id=name()))
        messages += [ToolMessage(name(), tool_call_id=call["id"], id=name()) for call in calls]
    return [*messages, AIMessage(name(), id=name())]


def safe_cut(messages, position):
    while position < len(messages) and messages[position].type == "tool":
        position -= 1
    return position


def without_turn(messages, position):
    questions = [n for n, message in enumerate(messages) if message.type == "human"]
    start = max(n for n in questions if n <= position)
    stop = min((n for n in questions if n > position), default=len(messages))
    return messages[:start] + messages[stop:]


@pytest.mark.parametrize("seed", range(2))
def test_edits_keep_messages_keys_and_notes_true(store, seed):
    choose, name = random.Random(seed), "first"
    messages, meanings, notes = [], {}, {}
    epoch = store.begin_turn(name, owner="ana")
    for step in range(60):
        action = choose.choice(["append"] * 4 + ["rewind", "delete", "replace", "fork"])
        position = choose.randrange(len(messages) // 2, len(messages)) if messages else None
        keys, before = store.read(name).keys, messages
        if position is None or action == "append":
            messages = messages + (added := random_turn(choose))
            store.append(name, added)
        else:
            at = choose.choice([position, position - len(messages), messages[position].id])
            cut = safe_cut(messages, position)
            assert store.locate(name, at) == cut
            if action == "rewind":
                store.rewind(name, at)
                messages = messages[:cut]
            elif action == "delete":
                store.delete_turn(name, at)
                messages = without_turn(messages, position)
            elif action == "replace":
                added = random_turn(choose)
                assert store.save_turn(name, added, epoch=epoch, replace_from=(cut, keys[cut]))
                messages = messages[:cut] + added
            else:
                store.fork(name, f"fork {step}", at)
                assert store.read(name).messages == messages
                name, messages = f"fork {step}", messages[:cut]
                epoch = store.read(name).epoch

        page = store.read(name)
        assert (page.epoch, page.messages, page.owner) == (epoch, messages, "ana")
        for length, key in enumerate(page.keys):
            assert meanings.setdefault(key, messages[:length]) == messages[:length]
            if length <= len(before) and messages[:length] == before[:length]:
                assert key == keys[length]
        if messages:
            [listed] = store.conversations(owner="ana", limit=1)
            assert (listed.session_id, listed.epoch, listed.key) == (name, epoch, page.keys[-1])
        start = choose.randint(0, len(messages))
        assert store.read(name, start, start).keys == [page.keys[start]]

        store.put_derived(name, epoch, {str(step): b"x"}, covers=start, key=page.keys[start])
        notes[str(step)] = messages[:start]
        expected = [b"x" if messages[: len(of)] == of else None for of in notes.values()]
        assert store.get_notes(name, epoch, notes) == expected
