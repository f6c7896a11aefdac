"""From the times at which tokens arrived to tokens a second. The engine and its peer are both judged here."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.tools.bench.cases import Case

_LEAST_STEADY_SHARE = 0.25  # Of a request's new tokens.


class Arrival(NamedTuple):
    seconds: float  # Since the call began.
    request: int
    tokens: int


class Run(NamedTuple):
    seconds: float
    arrivals: Sequence[Arrival]  # In order. Only a decode case needs them before a request's end.


class Speed(NamedTuple):
    tokens_per_second: float
    running: int | None = None  # The requests in a decode case's steady steps.


def speed(case: Case, run: Run) -> Speed:
    new_tokens = sum(arrival.tokens for arrival in run.arrivals)
    if new_tokens != case.requests * case.new_tokens:
        raise RuntimeError(f"a run made {new_tokens} tokens, and not the {case.requests * case.new_tokens} asked for")

    if case.is_decode:
        return _steady_speed(case, run.arrivals)
    return Speed(whole_call_speed(case, run))


def whole_call_speed(case: Case, run: Run) -> float:
    tokens = case.prompt if case.is_prefill else case.new_tokens
    return case.requests * tokens / run.seconds


def _steady_speed(case: Case, arrivals: Sequence[Arrival]) -> Speed:
    """Over the steps that only decode: after the last prompt has run, and until the first request ends."""
    received: dict[int, int] = {}
    steady: list[Arrival] = []
    for arrival in arrivals:
        if arrival.request not in received:
            steady.clear()
        steady.append(arrival)

        received[arrival.request] = received.get(arrival.request, 0) + arrival.tokens
        if received[arrival.request] == case.new_tokens:
            break

    # From one of that request's tokens to another, so that only whole steps count.
    last = steady[-1]
    start = next(index for index, arrival in enumerate(steady) if arrival.request == last.request)
    timed = steady[start + 1 :]

    steps = sum(arrival.tokens for arrival in timed if arrival.request == last.request)
    if steps < _LEAST_STEADY_SHARE * case.new_tokens:
        raise ValueError(
            f"only {steps} of {case.new_tokens} steps came after the last prompt, which is too few to time: "
            "allow more prompt tokens in a step, or fewer requests at once"
        )

    tokens = sum(arrival.tokens for arrival in timed)
    return Speed(tokens / (last.seconds - steady[start].seconds), running=round(tokens / steps))
