import pytest

from tests.support.checkpoints import greedy_of
from tests.support.engines import PROMPTS


@pytest.fixture(scope="session")
def want(narrow):
    """What `transformers` says to each of the prompts."""
    return [greedy_of(narrow.oracle, prompt, 20) for prompt in PROMPTS]
