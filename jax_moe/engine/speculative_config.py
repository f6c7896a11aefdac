"""The `speculative_config` of `LLM`, `generate` and `serve`. Its keys are vLLM's."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass

from jax_moe.textfile import parse_object
from jax_moe.validation import check_integer, check_number

_METHODS = ("ngram", "eagle3")
_MAX_DRAFTS = 31
_MAX_LOOKUP = 32
_USUAL_LOOKUP = 5


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str = ""
    num_speculative_tokens: int = 0
    model: str | None = None  # The draft head of eagle3: a folder, a hub id or a URL.
    revision: str | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    # For benchmarks: accept drafts by chance, whatever the model says.
    rejection_sample_method: str = "standard"
    synthetic_acceptance_length: float | None = None

    @classmethod
    def of(cls, given: object) -> "SpeculativeConfig":
        """From a mapping, or its JSON."""
        if isinstance(given, str):
            given = parse_object(given, "speculative_config")
        if not isinstance(given, Mapping):
            raise ValueError(f"speculative_config must be a dict, not {given!r:.80}")

        names = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name not in names:
                raise ValueError(f"speculative_config has no key {name!r:.80}, only {', '.join(names)}")

        values = dict(given)
        if isinstance(values.get("model"), os.PathLike):
            values["model"] = os.fspath(values["model"])
        return cls(**values)

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise ValueError(f"the method of speculative_config must be ngram or eagle3, not {self.method!r:.80}")
        check_integer("num_speculative_tokens", self.num_speculative_tokens, 1, _MAX_DRAFTS)

        if self.method == "ngram":
            self._check_ngram()
        else:
            self._check_eagle3()
        self._check_acceptance()

    @property
    def lookup(self) -> tuple[int, int]:
        """The shortest and the longest n-gram. Either of the two stands in for the other."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or _USUAL_LOOKUP
        return shortest, self.prompt_lookup_max or shortest

    @property
    def synthetic_rate(self) -> float | None:
        """The chance of each draft, once those before it are accepted, that gives the synthetic acceptance length."""
        if self.synthetic_acceptance_length is None:
            return None

        def length_at(rate: float) -> float:
            return sum(rate**drafts for drafts in range(self.num_speculative_tokens + 1))

        rates = [thousandths / 1000 for thousandths in range(1001)]
        wanted = self.synthetic_acceptance_length
        return min(rates, key=lambda rate: abs(length_at(rate) - wanted))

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
        if not self.model or not isinstance(self.model, str):
            raise ValueError(f"eagle3 needs a draft head's folder, hub id or URL as its model, not {self.model!r:.80}")
        if not isinstance(self.revision, str | None):
            raise ValueError(f"the draft head's revision must be a string, not {self.revision!r:.80}")

    def _check_acceptance(self) -> None:
        length = self.synthetic_acceptance_length
        if self.rejection_sample_method == "synthetic":
            check_number("synthetic_acceptance_length", length, 1, self.num_speculative_tokens + 1)
        elif self.rejection_sample_method != "standard":
            raise ValueError(
                f"rejection_sample_method must be standard or synthetic, not {self.rejection_sample_method!r:.80}"
            )
        elif length is not None:
            raise ValueError("synthetic_acceptance_length needs the rejection_sample_method synthetic")

    def _refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"the method {self.method} takes no {name}")
