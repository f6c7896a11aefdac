"""Harmony's control tokens."""

import itertools

from jax_moe.text.tokenizer import Tokenizer

FIRST_CONTROL = 199998  # Every id below it is text.
END_OF_TEXT = 199999
RETURN = 200002  # Ends the answer.
CHANNEL = 200005
START = 200006
END = 200007  # Ends a message, but not the reply.
MESSAGE = 200008
CALL = 200012  # Ends a tool call.

STOP_IDS = frozenset({END_OF_TEXT, RETURN, CALL})


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    if not tokenizer.available:
        return False
    control_tokens = tokenizer.control_tokens
    return control_tokens.get("<|start|>") == START and control_tokens.get("<|message|>") == MESSAGE


def assistant_opening(tokenizer: Tokenizer) -> list[int]:
    """Return `<|start|>assistant`, which begins each of the assistant's messages, and so ends a prompt."""
    return [START, *tokenizer.encode("assistant")]


def message_spans(ids: list[int]) -> list[tuple[int, int]]:
    """Return the start and the end of each message. The first span is whatever precedes the first `<|start|>`."""
    starts = [position for position, token in enumerate(ids) if token == START]
    return list(itertools.pairwise([0, *starts, len(ids)]))
