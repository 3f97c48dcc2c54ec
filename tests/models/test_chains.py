"""Walking and rebuilding chains."""

import copy
import pickle

import pytest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import ConfigurableField, Runnable

from langchain_tokenwindow.models.chains import UnchosenModel, bound_model, chat_model, rebuild
from tests.counting.samples import weather


class Spy(Runnable):
    """Answers with the model that it stands for and the keywords that it was given."""

    def __init__(self, model):
        self.model = model

    def invoke(self, input, config=None, **kwargs):
        return self.model, kwargs


def spy(step):
    return Spy(step) if isinstance(step, BaseChatModel) else step


def configurable(default):
    fields = {"configurable_fields": ("model",), "model_provider": "openai", "api_key": "dummy"}
    return init_chat_model(default, **fields)


@pytest.mark.parametrize("default", ["gpt-4o", None])
@pytest.mark.parametrize("bind_first", [True, False])
def test_each_call_gives_its_own_model_and_tools_to_the_replacement(default, bind_first):
    model = configurable(default)
    if bind_first:
        chain = rebuild(model.bind_tools([weather]), spy)
    else:
        chain = rebuild(model, spy).bind_tools([weather])
    for name in "gpt-4", "gpt-5":
        config = {"configurable": {"model": name}}
        for chosen, keywords in chain.invoke("Hi", config), chain.with_config(config).invoke("Hi"):
            assert (chosen.model_name, len(keywords["tools"])) == (name, 1)


def test_the_default_of_a_configurable_model():
    assert chat_model(configurable("gpt-4o") | StrOutputParser()).model_name == "gpt-4o"
    assert isinstance(chat_model(configurable(None)), UnchosenModel)
    assert "tools" in bound_model(configurable("gpt-4o").bind_tools([weather])).bindings[0]


def test_a_second_rebuild_sees_what_the_first_put_in():
    twice = rebuild(rebuild(configurable("gpt-4o"), spy), Spy)
    inner, _ = twice.invoke("Hi", {"configurable": {"model": "gpt-4"}})
    assert inner.model.model_name == "gpt-4"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda chain: pickle.loads(pickle.dumps(chain))])
def test_a_rebuilt_chain_can_be_copied_if_the_original_can(clone):
    chain = FakeListChatModel(responses=["a"]).bind(stop=["x"]).with_retry()
    chosen, keywords = clone(rebuild(chain, spy)).invoke("Hi")
    assert (chosen.responses, keywords) == (["a"], {"stop": ["x"]})


def test_configurable_fields_keep_the_config_that_was_set():
    model = FakeListChatModel(responses=["a"]).configurable_fields(responses=ConfigurableField("r"))
    config = {"configurable": {"r": ["b"]}}
    for chain in rebuild(model.with_config(config), spy), rebuild(model, spy).with_config(config):
        assert chain.invoke("Hi")[0].responses == ["b"]
