"""What a request goes through before an engine gets it. None of it needs the device, so a front end can do it too."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.config import ModelConfig
from jax_moe.engine.limits import Limits
from jax_moe.engine.messages import NewRequest, ServedAdapter
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.prompts import check_token_ids
from jax_moe.text.tokenizer import Tokenizer


class EngineInfo(NamedTuple):
    """What never changes in an engine. Only the number of pages differs between ranks."""

    config: ModelConfig
    tokenizer: Tokenizer
    limits: Limits
    group_size: int
    seed: str | None  # Of the requests that have none of their own.


class Intake:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._request_ids = itertools.count()
        self._seeds = random.Random(info.seed)

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        config = self._info.config
        check_token_ids(prompt, config, self._info.limits.context)
        if (token := max(params.logit_bias or [0])) >= config.vocab_size:
            raise ValueError(f"logit_bias has the token id {token}, but the vocabulary has {config.vocab_size}")
        if params.stop and not self._info.tokenizer.available:
            raise ValueError("stop strings need a tokenizer, and the checkpoint has none")

    def new_request(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        choice: int,
        adapter: ServedAdapter | None,
        cache_salt: str | None,
        bad_words: Sequence[Sequence[int]],
    ) -> NewRequest:
        """Give one completion an id and a seed of its own, so that any rank can run it."""
        seed = self._seeds.getrandbits(64) if params.seed is None else (int(params.seed) + choice) % 2**64
        return NewRequest(next(self._request_ids), prompt, params, seed, adapter, cache_salt, bad_words)
