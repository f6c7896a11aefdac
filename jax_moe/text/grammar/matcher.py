"""Computing which tokens a grammar allows next. `llguidance` reports errors in its matcher, and does not raise."""

import functools
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.grammar.time_limit import GrammarTime
from jax_moe.text.grammar.trial import Trials, Vocabulary, compile_lark
from jax_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 128
_THREADS = min(8, os.cpu_count() or 1)  # For masks, and as many for compiling.
_MASKS_AT_ONCE = 2 * _THREADS  # A server looks at the clock after so many.
_SECONDS_WITHOUT_THREADS = 0.0015
_MAX_ERROR_LENGTH = 400
_OWN_ERROR = re.compile(r"(?:failed to compile JSON schema: |(?=invalid regex))(.*?)(\n *\d+ \| |$)", re.DOTALL)


class Matcher:
    """One completion's position in its grammar."""

    def __init__(self, compiled: "LLMatcher", stop_ids: frozenset[int], grammar_time: GrammarTime) -> None:
        self.compiled = compiled  # All completions of one grammar share it.
        self.length = 0  # The number of tokens that it has taken.
        self.has_ended = False  # Whether it has taken a stop token. With `ignore_eos`, what follows is free.
        self.is_timed = False  # Whether its next mask is computed alone, because a step's masks were slow.
        self.refusal: str | None = None  # Why it gets no more masks.
        self._stop_ids = stop_ids
        self._time = grammar_time

    @functools.cached_property
    def library(self) -> "LLMatcher":
        """This completion's copy of `compiled`. It can take megabytes, so a completion that still waits has none."""
        return self.compiled.deep_copy()

    @property
    def error(self) -> str | None:
        """Why the grammar can go no further. It can turn out to be too complex only far into a completion."""
        return self.refusal or (_readable(self.library.get_error()) if self.library.is_error() else None)

    def advance(self, token_ids: Sequence[int]) -> None:
        self.length += len(token_ids)
        for token in token_ids:
            self.has_ended |= token in self._stop_ids
            if not self.has_ended:
                self.run_timed(functools.partial(self._consume, token))

    def after_draft(self, token: int) -> "Matcher | None":
        """Return a copy that has taken the token, or None if that is forbidden. Not every grammar can roll back."""
        if self.refusal or not self.library.validate_tokens([token]):
            return None

        copy = Matcher(self.compiled, self._stop_ids, self._time)
        copy.run_timed(functools.partial(copy._copy_state_of, self))
        copy.advance([token])
        return copy

    def run_timed(self, work: Callable[[], object]) -> None:
        """Do the work on this thread, or refuse the completion if its grammar has had its share of the step."""
        self.refusal = self.refusal or self._time.run(self.compiled, work)

    def _copy_state_of(self, other: "Matcher") -> None:
        self.library = other.library.deep_copy()

    def _consume(self, token: int) -> None:
        self.library.consume_token(token)


class Grammars:
    """Compiles grammars for one vocabulary, on threads of its own. Until the first one, it costs nothing."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.time = GrammarTime()
        self._loaded: tuple[Trials, LLTokenizer] | None = None
        self._loading = threading.Lock()
        self._compilers = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._start_compiling)

    def load(self) -> tuple[Trials, "LLTokenizer"]:
        """Index the vocabulary, here and for the trials. That takes a second or two, and stops every other thread."""
        tokenizer = self.tokenizer
        if not tokenizer.available or not tokenizer.stop_ids:
            raise ValueError(f"structured output needs a tokenizer and a stop token, and {tokenizer.folder} lacks one")

        with self._loading:
            if self._loaded is None:
                vocabulary = Vocabulary(tokenizer.files["tokenizer.json"], self.vocab_size, sorted(tokenizer.stop_ids))
                self._loaded = Trials(vocabulary), vocabulary.load()
            return self._loaded

    def matcher(self, compiled: "LLMatcher") -> Matcher:
        return Matcher(compiled, self.tokenizer.stop_ids, self.time)

    def masks(self, matchers: Mapping[int, Matcher], rows: int) -> np.ndarray:
        """Return int32 [rows, words], with a bit for each allowed token. A row without a matcher allows all."""
        from llguidance.numpy import allocate_token_bitmask

        masks = allocate_token_bitmask(rows, self.vocab_size)
        if self.time.limit is None:
            self._fill(masks, list(matchers.items()))
        else:
            self._fill_in_time(masks, matchers, self.time.limit)
        self.time.end_step()
        return masks

    def _fill(self, masks: np.ndarray, rows: Sequence[tuple[int, Matcher]]) -> None:
        """Fill the masks on this thread for a while, and then in parallel. Most take less time than waking a thread."""
        from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

        deadline = time.monotonic() + _SECONDS_WITHOUT_THREADS
        for done, (row, matcher) in enumerate(rows):
            if time.monotonic() > deadline:
                rest = [(matcher.library, row) for row, matcher in rows[done:]]
                fill_next_token_bitmask_par(self._mask_threads, rest, masks)
                return
            fill_next_token_bitmask(matcher.library, masks, row)

    def _fill_in_time(self, masks: np.ndarray, matchers: Mapping[int, Matcher], seconds: float) -> None:
        """Fill the masks in parallel for `seconds`, and then one by one, which shows whose grammar is slow."""
        timed = [(row, matcher) for row, matcher in matchers.items() if matcher.is_timed or matcher.refusal]
        others = [(row, matcher) for row, matcher in matchers.items() if not (matcher.is_timed or matcher.refusal)]

        deadline = time.monotonic() + seconds
        for end in range(_MASKS_AT_ONCE, len(others) + _MASKS_AT_ONCE, _MASKS_AT_ONCE):
            self._fill(masks, others[end - _MASKS_AT_ONCE : end])
            if time.monotonic() > deadline:
                timed += others[end:]
                for _, matcher in others[:end]:
                    matcher.is_timed = True
                break

        for row, matcher in timed:  # The library computes a lone mask on this thread.
            matcher.is_timed = False
            matcher.run_timed(functools.partial(self._fill, masks, [(row, matcher)]))

    @functools.cached_property
    def _mask_threads(self) -> "LLExecutor":
        import llguidance

        return llguidance.LLExecutor(_THREADS)

    def _start_compiling(self, structured: StructuredOutputsParams) -> "Future[LLMatcher]":
        """Return a future, which raises `ValueError` for a grammar that cannot be used."""
        return self._compilers.submit(self._compile, structured)

    def _compile(self, structured: StructuredOutputsParams) -> "LLMatcher":
        trials, vocabulary = self.load()
        try:
            return compile_lark(vocabulary, trials.safe_source(structured))
        except ValueError as error:
            raise ValueError(f"the schema or grammar is not supported: {_readable(str(error))}") from None
        except Exception:
            self.compile.cache_clear()  # The fault is not the grammar's, so the next request must try again.
            raise


def check_compiled(compiling: "Future[LLMatcher]") -> None:
    """Wait for a grammar, and raise a copy of its error. The cached error would keep every caller's frames."""
    error = compiling.exception()
    if isinstance(error, ValueError):
        raise ValueError(str(error))
    if error:
        raise RuntimeError(f"compiling a grammar has failed: {error}") from error


def _readable(error: str) -> str:
    error = error.partition("<backtrace>")[0].removesuffix("<non-verbose/>")
    error = error.replace("NoExtensionBias", "no text can match it")
    if own := _OWN_ERROR.search(error):  # The rest quotes a grammar that the user has not written.
        error = own[1]
    return " ".join(error.split())[:_MAX_ERROR_LENGTH]
