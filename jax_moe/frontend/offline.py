"""Runs a list of prompts through an engine, for `LLM` and for `jax-moe generate`."""

import logging
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from jax_moe.engine.messages import PositionLogprobs, ServedAdapter
from jax_moe.frontend.completion import Completion
from jax_moe.frontend.interrupts import deferred_interrupts
from jax_moe.frontend.multi_rank import AnyEngine
from jax_moe.outputs import CompletionOutput, RequestOutput
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.encoder import Prompt
from jax_moe.text.grammar.matcher import check_compiled
from jax_moe.text.reply import Part, joined_text, message_of
from jax_moe.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# The callback gets a task's index, its new tokens, and its reply so far.
OnTokens = Callable[[int, list[int], Sequence[Part]], None]


class Task(NamedTuple):
    """One prompt, with the settings for its completions."""

    name: str  # For error messages: "prompt 3", or a file and a line.
    prompt: Prompt
    params: SamplingParams
    adapter: ServedAdapter | None = None


def check(engine: AnyEngine, task: Task) -> None:
    try:
        engine.check(task.prompt.token_ids, task.params)
        if task.params.structured_outputs:
            check_compiled(engine.constraints.grammars.compile(task.params.structured_outputs))
    except ValueError as error:
        raise ValueError(f"{task.name}: {error}") from None


def generate(
    engine: AnyEngine, tasks: Sequence[Task], *, progress: bool, on_tokens: OnTokens | None = None
) -> Generator[tuple[int, RequestOutput], None, None]:
    """Yield each task's index and result as it finishes or fails. The tasks must have passed `check`."""
    engine.compile_for(engine.workload([(len(task.prompt.token_ids), task.params) for task in tasks]), progress)

    run = _Run(engine, tasks, on_tokens)
    try:
        while True:
            with deferred_interrupts():
                finished = run.step()
            for index, completions in finished:
                yield index, _request_output(index, tasks[index], completions, engine.tokenizer)
            if engine.idle:
                return
    finally:
        with deferred_interrupts():
            run.abort()


class _Run:
    def __init__(self, engine: AnyEngine, tasks: Sequence[Task], on_tokens: OnTokens | None) -> None:
        self._engine = engine
        self._on_tokens = on_tokens
        self._tasks = tasks
        self._unstarted = enumerate(tasks)
        self._completions: dict[int, list[Completion]] = {}  # Of each unfinished task.
        self._live: dict[int, tuple[int, Completion]] = {}  # Each request's task and completion.
        self._has_warned = False

    def step(self) -> list[tuple[int, list[Completion]]]:
        """Start tasks while the engine has room, take one step, and return the tasks that have finished."""
        while self._engine.wants_requests and (entry := next(self._unstarted, None)):
            self._start(*entry)

        finished = []
        for update in self._engine.step():
            index, completion = self._live[update.request_id]
            known = len(completion.token_ids)
            completion.add(update)
            if self._on_tokens:
                self._on_tokens(index, completion.token_ids[known:], completion.reply.parts)

            if completion.error and not self._has_warned:  # Once, since weights that hold NaN fail every task.
                logger.warning("%s failed, and the others go on: %s", self._tasks[index].name, completion.error)
                self._has_warned = True

            if completion.finish_reason:
                self._engine.abort(update.request_id)  # The engine does not see a stop string.
                del self._live[update.request_id]
                if all(each.finish_reason for each in self._completions[index]):
                    finished.append((index, self._completions.pop(index)))
        return finished

    def abort(self) -> None:
        for request_id in self._live:
            self._engine.abort(request_id)

    def _start(self, index: int, task: Task) -> None:
        prompt, params, bad_words = task.prompt, task.params, task.prompt.bad_words
        self._completions[index] = []
        for choice in range(params.n):
            completion = Completion(choice, prompt.token_ids, params, prompt.parser(self._engine.tokenizer, params))
            self._completions[index].append(completion)
            request_id = self._engine.add(prompt.token_ids, params, choice, task.adapter, prompt.cache_salt, bad_words)
            self._live[request_id] = (index, completion)


def _request_output(index: int, task: Task, completions: list[Completion], tokenizer: Tokenizer) -> RequestOutput:
    prompt_logprobs = None
    begun = [completion for completion in completions if completion.token_ids]  # The others failed at once.
    if task.params.prompt_logprobs is not None and begun:
        prompt_logprobs = [None, *_with_decoded_tokens(begun[0].prompt_logprobs, task.params, tokenizer)]

    outputs = [_completion_output(completion, tokenizer) for completion in completions]
    if task.prompt.chat:
        for completion, output in zip(completions, outputs, strict=True):
            # With the prompt's length, a call's id differs from earlier ones, and is the same in every run.
            message = message_of(completion.reply.parts, len(completion.prompt))
            output.content, output.reasoning, output.tool_calls = message

    return RequestOutput(
        request_id=str(index),
        prompt=task.prompt.text,
        prompt_token_ids=task.prompt.token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=outputs,
        num_cached_tokens=completions[0].cached_tokens,
    )


def _completion_output(completion: Completion, tokenizer: Tokenizer) -> CompletionOutput:
    params = completion.params
    token_ids = completion.token_ids

    logprobs = None
    cumulative_logprob = None
    if params.logprobs is not None:
        logprobs = _with_decoded_tokens(completion.logprobs, params, tokenizer)
        cumulative_logprob = sum(each[token].logprob for each, token in zip(logprobs, token_ids, strict=True))

    own_stop_token = token_ids[-1] if token_ids and token_ids[-1] in (params.stop_token_ids or ()) else None
    return CompletionOutput(
        index=completion.index,
        text=joined_text(completion.reply.parts, "content") or "",
        token_ids=token_ids,
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason=completion.finish_reason,
        stop_reason=completion.reply.stop_string or own_stop_token,
        routed_experts=completion.routed_experts,
        error=completion.error,
    )


def _with_decoded_tokens(
    positions: list[PositionLogprobs], params: SamplingParams, tokenizer: Tokenizer
) -> list[PositionLogprobs]:
    if tokenizer.available and params.detokenize:
        for position in positions:
            for token, logprob in position.items():
                logprob.decoded_token = tokenizer.decode([token], skip_special_tokens=False)
    return positions
