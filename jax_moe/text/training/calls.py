"""The calls that an episode's tokens end with, and which of them each result answers."""

from collections.abc import Mapping, Sequence

from jax_moe.sampling_params import SamplingParams
from jax_moe.text.chat import Message
from jax_moe.text.harmony.reply import HarmonyReply
from jax_moe.text.harmony.tokens import CALL, END, MESSAGE, STOP_IDS, assistant_opening, message_spans
from jax_moe.text.reply import Part, index_of_call
from jax_moe.text.tokenizer import Tokenizer


def open_calls(tokenizer: Tokenizer, ids: list[int]) -> list[Part]:
    """Return the calls of the latest reply.

    A malformed reply can hold any header, so only the stop token of the reply before it bounds the search.
    The other roles' messages in between have no calls.
    """
    opening = assistant_opening(tokenizer)

    def ends_a_reply(position: int) -> bool:
        if ids[position] == CALL:  # A rendered reply can have several calls in a row.
            return ids[position + 1 : position + 3] != opening
        return ids[position] in STOP_IDS

    start = next((position + 1 for position in reversed(range(len(ids) - 1)) if ends_a_reply(position)), 0)
    tokens = _without_prompts_headers(ids[start:], opening)

    reply = HarmonyReply(tokenizer, SamplingParams(), has_tools=True)
    is_cut_off = ids[-1] not in STOP_IDS
    return [part for part in reply.read_whole(tokens if is_cut_off else tokens[:-1], is_cut_off) if part.name]


def _without_prompts_headers(ids: list[int], opening: list[int]) -> list[int]:
    """Remove the `opening` that follows another role's message, so that a reply is read as its sampler read it."""
    kept: list[int] = []
    follows_prompt = False
    for start, end in message_spans(ids):
        message = ids[start:end]
        is_assistants = message[: len(opening)] == opening
        kept += message[len(opening) :] if is_assistants and follows_prompt else message
        follows_prompt = not is_assistants and MESSAGE in message and message[-1] == END
    return kept


def answered_calls(calls: Sequence[Part], results: Mapping[int, Message]) -> list[Part]:
    """Return the call of each result. `results` are keyed by their numbers, for errors.

    Tokens hold no ids, so an id is needed and read only where a result could come from either of two tools.
    """
    waiting = dict(enumerate(calls))
    answered = []
    for number, result in results.items():
        fitting = [index for index, call in waiting.items() if result.name in (None, call.name, call.recipient)]
        if not fitting:
            tool = f"{result.name!r:.80}" if result.name else "a tool"
            raise ValueError(
                f"message {number} is a result of {tool}, but token_ids end with no call that waits for it"
            )

        if result.tool_call_id and len({waiting[index].recipient for index in fitting}) > 1:
            fitting = [index for index in fitting if index == index_of_call(result.tool_call_id)]
            if not fitting:
                raise ValueError(
                    f"several tools were called, and none by the id {result.tool_call_id!r:.80} of message {number}: "
                    "give it the id from parse, or its tool's name"
                )
        answered.append(waiting.pop(fitting[0]))
    return answered
