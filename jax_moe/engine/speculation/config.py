"""The `speculative_config` of `LLM`, `generate` and `serve`. Its keys are vLLM's."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_moe.textfile import parse_object
from jax_moe.validation import Lacking, check_integer

_METHODS = ("ngram", "eagle3")
_MAX_DRAFTS = 31
_MAX_LOOKUP = 32
_USUAL_LOOKUP = 5
_NGRAM_NAMES = ("ngram", "[ngram]")  # vLLM takes either, as the method or as the model.

# The keys of vLLM's for which we have no feature.
_LACKING = {
    "attention_backend": Lacking(None, "a head uses the model's attention"),
    "code_revision": Lacking(None, "no code from a checkpoint ever runs"),
    "disable_padded_drafter_batch": Lacking(False, "the drafter's batch is always padded"),
    "draft_load_config": Lacking(None, "a head is read from its safetensors"),
    "draft_sample_method": Lacking("greedy", "drafts are always greedy"),
    "draft_tensor_parallel_size": Lacking(1, "each rank holds the whole head"),
    "enforce_eager": Lacking(False, "give it to LLM, or as --enforce-eager"),
    "kv_cache_dtype": Lacking("auto", "a head's cache has the model's dtype"),
    "max_model_len": Lacking(None, "the drafter has the model's context"),
    "moe_backend": Lacking("auto", "a head has no experts"),
    "num_speculative_tokens_per_batch_size": Lacking(None, "the engine shortens drafts as the batch grows"),
    "parallel_drafting": Lacking(False, "a head drafts one token after another"),
    "quantization": Lacking(None, "a head has the model's dtype"),
    "rejection_sample_method": Lacking("standard", "a draft is accepted only if the model draws it too"),
    "synthetic_acceptance_length": Lacking(None, "jax-moe bench has cases with a synthetic acceptance"),
    "synthetic_acceptance_rates": Lacking(None, "jax-moe bench has cases with a synthetic acceptance"),
    "use_heterogeneous_vocab": Lacking(False, "a head must be for the model's vocabulary"),
    "use_local_argmax_reduction": Lacking(False, "each rank holds the whole head"),
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    model: str | None = None  # The draft head of eagle3: a folder, a hub id or a URL.
    revision: str | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    @classmethod
    def of(cls, given: object) -> "SpeculativeConfig":
        """Read a mapping, or its JSON."""
        if isinstance(given, str):
            given = parse_object(given, "speculative_config")
        if not isinstance(given, Mapping):
            raise ValueError(f"speculative_config must be a dict, not {given!r:.80}")

        values = _own_values(given)
        if isinstance(values.get("model"), os.PathLike):
            values["model"] = os.fspath(values["model"])

        values["method"] = _method_of(values)
        if values["method"] == "ngram" and values.get("model") in _NGRAM_NAMES:
            del values["model"]
        if "num_speculative_tokens" not in values:
            raise ValueError(
                f"speculative_config requires the key num_speculative_tokens: an integer from 1 to {_MAX_DRAFTS}"
            )
        return cls(**values)

    def __post_init__(self) -> None:
        _check_method(self.method)
        check_integer("num_speculative_tokens", self.num_speculative_tokens, 1, _MAX_DRAFTS)

        if self.method == "ngram":
            self._check_ngram()
        else:
            self._check_eagle3()

    @property
    def lookup(self) -> tuple[int, int]:
        """Return the shortest and the longest n-gram. If only one is given, it stands for both."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or _USUAL_LOOKUP
        return shortest, self.prompt_lookup_max or shortest

    def describe(self) -> str:
        most = f"up to {self.num_speculative_tokens} draft tokens a step"
        if self.method == "eagle3":
            return f"eagle3, {most}, from the head {self.model}"
        shortest, longest = self.lookup
        lengths = f"{shortest} to {longest}" if shortest < longest else shortest
        return f"ngram, {most}, from matches of {lengths} tokens"

    def _check_ngram(self) -> None:
        self._refuse("model", "revision")
        for name in ("prompt_lookup_min", "prompt_lookup_max"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, _MAX_LOOKUP)

        shortest, longest = self.lookup
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max")

    def _check_eagle3(self) -> None:
        self._refuse("prompt_lookup_min", "prompt_lookup_max")
        if self.model is None:
            raise ValueError("eagle3 needs a draft head: the key model is required, with its folder, hub id or URL")
        if not self.model or not isinstance(self.model, str):
            raise ValueError(f"eagle3 needs a draft head's folder, hub id or URL as its model, not {self.model!r:.80}")
        if not isinstance(self.revision, str | None):
            raise ValueError(f"the draft head's revision must be a string, not {self.revision!r:.80}")

    def _refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"the method {self.method} takes no {name}")


def _own_values(given: Mapping[str, object]) -> dict[str, Any]:
    """Return the values of our keys. Any other must be one of vLLM's, and ask for nothing. None counts as left out."""
    names = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    for name, value in given.items():
        if name in _LACKING:
            _LACKING[name].check(f"the {name} of speculative_config", value)
        elif name not in names:
            raise ValueError(f"speculative_config has no key {name!r:.80}, only {', '.join(names)}")
    return {name: given[name] for name in names if given.get(name) is not None}


def _method_of(values: Mapping[str, object]) -> object:
    if "method" not in values and "model" not in values:
        raise ValueError("speculative_config requires the key method: ngram or eagle3")
    if values.get("method", values.get("model")) in _NGRAM_NAMES:
        return "ngram"

    # We have only one kind of head, and loading refuses any other.
    method = values.get("method", "eagle3")
    _check_method(method)
    return method


def _check_method(method: object) -> None:
    if method not in _METHODS:
        raise ValueError(f"the method of speculative_config must be ngram or eagle3, not {method!r:.80}")
