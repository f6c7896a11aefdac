"""Runs a list of prompts through an engine."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from jax_moe.engine.completion import Completion
from jax_moe.engine.engine import Engine
from jax_moe.engine.request import Request
from jax_moe.outputs import RequestOutput
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.prompts import Prompt

OnToken = Callable[[int, int, str], None]  # Gets a job's index, its new token, and the text that this completes.


class Job(NamedTuple):
    name: str  # For error messages: "prompt 3", or a file and a line.
    prompt: Prompt
    params: SamplingParams


def check(engine: Engine, job: Job) -> None:
    try:
        engine.check(job.prompt.token_ids)
        if job.params.stop and not engine.tokenizer.available:
            raise ValueError("stop strings need a tokenizer, and the checkpoint has none")
    except ValueError as error:
        raise ValueError(f"{job.name}: {error}") from None


def _output(index: int, job: Job, choices: list[Completion]) -> RequestOutput:
    first = choices[0]
    scores = None if job.params.prompt_logprobs is None else [None, *first.decoded(first.request.prompt_logprobs)]
    outputs = [choice.output(number) for number, choice in enumerate(choices)]
    return RequestOutput(str(index), *job.prompt, scores, outputs)


def generate(
    engine: Engine, jobs: Sequence[Job], *, progress: bool, on_token: OnToken | None = None
) -> Generator[tuple[int, RequestOutput], None, None]:
    """Yields each job's index and result as it finishes. The jobs must have passed `check`."""
    engine.compile_for([(len(job.prompt.token_ids), job.params) for job in jobs], progress)

    unstarted = iter(enumerate(jobs))
    live: dict[Request, tuple[int, Completion]] = {}
    choices: dict[int, list[Completion]] = {}
    try:
        while True:
            while engine.wants_requests and (entry := next(unstarted, None)):
                index, (_, prompt, params) = entry
                requests = [engine.add(prompt.token_ids, params, choice) for choice in range(params.n)]
                choices[index] = [Completion(request, engine.tokenizer) for request in requests]
                live |= {completion.request: (index, completion) for completion in choices[index]}
            if (advanced := engine.step()) is None:
                return
            for request in advanced:
                index, completion = live[request]
                text = completion.advance()
                if on_token:
                    on_token(index, request.tokens[-1], text)
                if completion.stop_string:
                    engine.finish(request, "stop")
                if request.finish_reason:
                    del live[request]
                    if not any(choice.request in live for choice in choices[index]):
                        yield index, _output(index, jobs[index], choices.pop(index))
    finally:
        for request in live:
            engine.finish(request, "abort")
