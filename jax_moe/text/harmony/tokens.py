"""Harmony's control tokens."""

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
