import pytest
import transformers

from jax_moe import LLM
from tests.support.checkpoints import SMALL
from tests.support.servers import running


@pytest.fixture(scope="session")
def llm(narrow_model):
    return LLM(narrow_model, **SMALL)


@pytest.fixture
def server(llm):
    with running(llm._engine) as remote:
        yield remote


@pytest.fixture(scope="session")
def theirs(narrow):
    return transformers.AutoTokenizer.from_pretrained(narrow.dense)
