"""Which tokens a grammar allows next, by `llguidance`. Its calls report errors in the matcher, and do not raise."""

import functools
import os
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text import grammar, grammar_trial
from jax_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 128
_MASK_THREADS = 8
_MAX_ERROR_LENGTH = 400
_OWN_ERROR = re.compile(r"(?:failed to compile JSON schema: |(?=invalid regex))(.*?)(\n *\d+ \| |$)", re.DOTALL)


class Matcher:
    """One completion's place in its grammar."""

    def __init__(self, compiled: "LLMatcher", stop_ids: frozenset[int]) -> None:
        self.library = compiled.deep_copy()
        self.length = 0  # The tokens that it has taken.
        self.has_ended = False  # At a stop token. With `ignore_eos`, what follows is free.
        self._stop_ids = stop_ids

    @property
    def error(self) -> str | None:
        """A grammar can turn out to be too complex only once a completion is far into it."""
        return _readable(self.library.get_error()) if self.library.is_error() else None

    def advance(self, token_ids: Sequence[int]) -> None:
        self.length += len(token_ids)
        for token in token_ids:
            self.has_ended |= token in self._stop_ids
            if not self.has_ended:
                self.library.consume_token(token)


class Grammars:
    """Compiles grammars for one vocabulary, on threads of its own. Until the first one, it costs nothing."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._compilers = ThreadPoolExecutor(thread_name_prefix="grammar")
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._start_compiling)

    def load(self) -> "LLTokenizer":
        """Index the vocabulary, which takes a second or two, and stops every other thread."""
        tokenizer = self.tokenizer
        if not tokenizer.available or not tokenizer.stop_ids:
            raise ValueError(f"structured output needs a tokenizer and a stop token, and {tokenizer.folder} lacks one")

        import llguidance

        with self._loading:
            if self._vocabulary is None:
                source = tokenizer.files["tokenizer.json"]
                self._vocabulary = llguidance.LLTokenizer(source, self.vocab_size, sorted(tokenizer.stop_ids))
            return self._vocabulary

    def matcher(self, compiled: "LLMatcher") -> Matcher:
        return Matcher(compiled, self.tokenizer.stop_ids)

    def masks(self, matchers: Mapping[int, Matcher], rows: int) -> np.ndarray:
        """int32 [rows, words], with a bit for each token. A row that has no matcher allows them all."""
        from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

        masks = allocate_token_bitmask(rows, self.vocab_size)
        fill_next_token_bitmask_par(self._mask_threads, [(each.library, row) for row, each in matchers.items()], masks)
        return masks

    @functools.cached_property
    def _mask_threads(self) -> "LLExecutor":
        import llguidance

        return llguidance.LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))

    def _start_compiling(self, structured: StructuredOutputsParams) -> "Future[LLMatcher]":
        """The future raises `ValueError` for a grammar that cannot be used."""
        return self._compilers.submit(self._compile, structured)

    def _compile(self, structured: StructuredOutputsParams) -> "LLMatcher":
        import llguidance

        vocabulary = self.load()
        source = grammar.source(structured)
        if error := grammar_trial.error_of(source):
            raise _unsupported(error)

        limits = llguidance.LLParserLimits(verbose_errors=False)
        compiled = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
        compiled.compute_bitmask()  # Which shows a grammar that nothing matches.
        if compiled.is_error():
            raise _unsupported(compiled.get_error())
        return compiled


def check_compiled(compiling: "Future[LLMatcher]") -> None:
    """Wait for it. Its own error is cached, and would keep the frames of every caller if it were raised again."""
    error = compiling.exception()
    if isinstance(error, ValueError):
        raise ValueError(str(error))
    if error:
        raise RuntimeError(f"compiling a grammar has failed: {error}") from error


def _unsupported(error: str) -> ValueError:
    return ValueError(f"the schema or grammar is not supported: {_readable(error)}")


def _readable(error: str) -> str:
    error = error.partition("<backtrace>")[0].removesuffix("<non-verbose/>")
    error = error.replace("NoExtensionBias", "no text can match it")
    if own := _OWN_ERROR.search(error):  # The rest quotes a grammar that the user has not written.
        error = own[1]
    return " ".join(error.split())[:_MAX_ERROR_LENGTH]
