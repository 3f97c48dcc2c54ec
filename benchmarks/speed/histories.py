"""Generated conversations. No message is ever repeated, so no cache gets a hit it did not earn."""

import itertools
import json
import random

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

ENGLISH = """time year people way day thing world life hand part child eye place work week case
point company number group problem fact house water room mother area money story month book job
word business issue side kind head service friend father power hour game line end member law car
city name team minute idea body information back parent face level office door health person art
war history party result change morning reason research moment teacher force education garden
make know take see come think look want give use find tell ask seem feel try leave call good new
first last long great little other old right big high different small large next early young the
the the the of of of and and and to to to a a in in is is that it for you was with on as have"""
JAPANESE = """東京 天気 会議 予定 電車 料理 旅行 仕事 週末 家族 映画 音楽 学校 時間 問題 資料 写真
病院 公園 京都 紅葉 温泉 予約 確認 説明 相談 準備 連絡 について を が は に で と の から まで
しました ですね ください でしょうか とても 少し 明日 昨日 来週 新しい 大切な 、 、 。 。"""
KINDS = ("english", "japanese", "tools")

_seeds = itertools.count()


def turns(kind):
    """An endless series of turns, each a list of messages of about 50 tokens."""
    rng = random.Random(next(_seeds))
    words, glue = (JAPANESE.split(), "") if kind == "japanese" else (ENGLISH.split(), " ")

    def text(least, most):
        picked = rng.choices(words, k=rng.randint(least, most))
        return glue.join([*picked, f"{rng.getrandbits(20):x}"])

    for number in itertools.count():
        middle = []
        if kind == "tools":
            calls = [
                {"name": "search", "args": {"query": text(2, 6)}, "id": f"call_{number}_{index}"}
                for index in range(rng.choice([1, 1, 2, 3]))
            ]
            middle = [AIMessage("", tool_calls=calls)]
            for call in calls:
                found = json.dumps({"title": text(3, 8), "body": text(20, 60)})
                middle.append(ToolMessage(found, tool_call_id=call["id"]))
        yield [HumanMessage(text(8, 40)), *middle, AIMessage(text(30, 100))]


def history(kind, size):
    """About `size` messages, and the turns that follow them."""
    source, messages = turns(kind), []
    while len(messages) < size:
        messages += next(source)
    return messages, source
