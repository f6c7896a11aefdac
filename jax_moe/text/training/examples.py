"""A conversation as a training example: its tokens, and which of them the assistant wrote."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jax_moe.text.chat import Message
from jax_moe.text.encoder import PromptEncoder
from jax_moe.text.harmony import speaks_harmony
from jax_moe.text.harmony.format import without_empty_turns
from jax_moe.text.harmony.tokens import CALL, CHANNEL, END, RETURN, assistant_opening, message_spans
from jax_moe.text.openai_chat import REASONING_FIELDS, read_messages, read_request
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.text.training.episodes import common_length
from jax_moe.textfile import JsonValue

Messages = Sequence[Mapping[str, JsonValue]]

_OTHER_LOSS_FLAGS = ("train", "training", "trainable", "loss", "loss_mask", "masked")  # Of other trainers.
_SPELLED_REASONING = re.compile(r"<\|channel\|>|</?think>")
_ONE_REPLY_AT_A_TIME = "encode the conversation up to each reply, with last_reply_only=True"


class EncodedChat(NamedTuple):
    token_ids: np.ndarray  # int32 [time]
    assistant_mask: np.ndarray  # bool [time]. `Model.logprobs` scores the tokens after the first: see `[1:]`.


class _Render(Protocol):
    def __call__(self, messages: Messages, **variables: JsonValue) -> list[int]: ...


def encode_example(
    tokenizer: Tokenizer,
    prompts: PromptEncoder,
    messages: Messages,
    variables: Mapping[str, JsonValue],
    last_reply_only: bool,
) -> EncodedChat:
    """Render a finished conversation with the template's `variables`, and find its replies."""
    parsed = read_messages(messages)
    if len(parsed) < 2 or parsed[-1].role != "assistant":
        raise ValueError("a conversation to train on must end with the assistant's reply to an earlier message")

    def render(messages: Messages, **more: JsonValue) -> list[int]:
        return prompts.render(read_request(messages, None, None, **more, **variables))

    trained = _replies_to_train(messages, parsed, last_reply_only)
    encode = _encode_harmony if speaks_harmony(tokenizer) else _encode_with_template
    return encode(tokenizer, render, messages, parsed, trained)


def _replies_to_train(messages: Messages, parsed: Sequence[Message], last_reply_only: bool) -> set[int]:
    """Return the indices of the messages that belong in the mask."""
    trained = {index for index, message in enumerate(messages) if _has_weight(message, index + 1)}
    for index, (first, second) in enumerate(itertools.pairwise(parsed)):
        is_one_reply = first.role == second.role == "assistant" and first.is_empty and first.reasoning
        if is_one_reply and (index in trained) != (index + 1 in trained):
            raise ValueError(f"message {index + 1} is the reasoning of the next, so the two need the same weight")

    if last_reply_only:
        trained &= {len(messages) - 1}
    for index in sorted(trained):
        if spelled := _SPELLED_REASONING.search(parsed[index].content):
            raise ValueError(
                f"the content of message {index + 1} has {spelled[0]}, which would be trained as text of the answer: "
                "put the reasoning in the field reasoning, and only the answer in content"
            )
    return trained


def _has_weight(message: Mapping[str, JsonValue], number: int) -> bool:
    for name in _OTHER_LOSS_FLAGS:
        if message.get(name) is not None:
            raise ValueError(
                f"message {number} has the field {name}: to leave a reply out of the loss, give it a weight of 0"
            )

    is_reply = message["role"] == "assistant"
    weight = message.get("weight")
    if weight is None:
        return is_reply
    if weight not in (0, is_reply):
        allowed = "0 or 1" if is_reply else "0, since only the assistant is trained"
        raise ValueError(f"the weight of message {number} must be {allowed}, not {weight!r:.40}")
    return bool(weight)


class _Written(NamedTuple):
    """One of harmony's messages from the assistant."""

    drawn: slice  # The tokens of it that a sampler would have drawn.
    is_reasoning: bool
    is_answer_or_call: bool


def _encode_harmony(
    tokenizer: Tokenizer, render: _Render, messages: Messages, parsed: Sequence[Message], trained: Collection[int]
) -> EncodedChat:
    if parsed[-1].is_empty:
        raise ValueError(f"message {len(parsed)} has neither content nor tool_calls, so it is no reply to train on")
    if parsed[-1].tool_calls:
        ids = render(messages, add_generation_prompt=False)
    else:  # As history, the answer would lose its reasoning and end in <|end|>.
        ids = [*render(messages, continue_final_message=True), RETURN]

    mask = np.zeros(len(ids), bool)
    unclaimed = _written_messages(tokenizer, ids)
    for index, message in without_empty_turns(parsed, keeps_last=False).items():
        if message.role != "assistant":
            continue

        written = _take_reply(unclaimed, message, index + 1)
        if index not in trained:
            continue
        if message.reasoning and not any(each.is_reasoning for each in written):
            raise ValueError(
                f"GPT-OSS is not shown the reasoning of message {index + 1} once a later turn begins, "
                f"so it would learn to reply without any: {_ONE_REPLY_AT_A_TIME}"
            )
        for each in written:
            mask[each.drawn] = True
    return EncodedChat(np.array(ids, np.int32), mask)


def _written_messages(tokenizer: Tokenizer, ids: list[int]) -> Iterator[_Written]:
    """Find the assistant's messages by their headers, which users' text cannot forge."""
    opening = assistant_opening(tokenizer)
    final = [*opening, CHANNEL, *tokenizer.encode("final")]
    analysis = [*opening, CHANNEL, *tokenizer.encode("analysis")]

    is_within_reply = False
    for start, end in message_spans(ids):
        message = ids[start:end]
        if message[: len(opening)] != opening:
            is_within_reply = False
            continue

        is_answer, is_call = message[: len(final)] == final, message[-1] == CALL
        # The prompt ends with the opening of a reply's first message. The model writes those of the others.
        first = start if is_within_reply else start + len(opening)
        # An earlier answer's <|end|> stands for the <|return|> that was drawn, and would stop no sampler.
        last = end - 1 if is_answer and message[-1] == END else end
        yield _Written(slice(first, last), message[: len(analysis)] == analysis and not is_call, is_answer or is_call)
        is_within_reply = not (is_answer or is_call)


def _take_reply(unclaimed: Iterator[_Written], message: Message, number: int) -> list[_Written]:
    """Take harmony's messages up to this one's answer, or up to its last call."""
    taken = []
    missing = len(message.tool_calls) or 1
    for written in unclaimed:
        taken.append(written)
        missing -= written.is_answer_or_call
        if not missing:
            return taken
    raise ValueError(f"the chat template leaves out an answer or a tool call of message {number}, or of an earlier one")


def _encode_with_template(
    tokenizer: Tokenizer, render: _Render, messages: Messages, parsed: Sequence[Message], trained: Collection[int]
) -> EncodedChat:
    """Find each reply between the rendering of its prompt, and that of the conversation up to its end."""
    ids = render(messages, add_generation_prompt=False)
    mask = np.zeros(len(ids), bool)
    for index in sorted(index for index in trained if index > 0):  # A greeting has no prompt.
        finished = render(messages[: index + 1], add_generation_prompt=False)
        _check_all_is_shown(render, messages[: index + 1], parsed[index], finished)

        start = _start_of_reply(tokenizer, render(messages[:index], add_generation_prompt=True), finished, index + 1)
        stops = (position + 1 for position in range(start, len(finished)) if finished[position] in tokenizer.stop_ids)
        end = next(stops, None)
        if end is None:
            raise ValueError(
                f"the chat template ends message {index + 1} with none of the checkpoint's stop tokens "
                f"{sorted(tokenizer.stop_ids)}, so the model would not learn to stop: "
                "end a reply with one, or add the template's own to eos_token_id in generation_config.json"
            )
        if ids[:end] != finished[:end]:
            raise ValueError(
                f"the chat template renders the conversation up to message {index + 1} differently once more follow: "
                f"{_ONE_REPLY_AT_A_TIME}"
            )
        mask[start:end] = True
    return EncodedChat(np.array(ids, np.int32), mask)


def _check_all_is_shown(render: _Render, messages: Messages, reply: Message, ids: list[int]) -> None:
    """Refuse a template that drops the last message's calls or reasoning, which the model would then learn to skip."""
    for given, fields in ((reply.tool_calls, ("tool_calls",)), (reply.reasoning, REASONING_FIELDS)):
        without = [*messages[:-1], {**messages[-1], **dict.fromkeys(fields)}]
        if given and render(without, add_generation_prompt=False) == ids:
            raise ValueError(
                f"the chat template leaves out the {fields[0]} of message {len(messages)}: "
                "remove that field, or pass a chat_template that shows it"
            )


def _start_of_reply(tokenizer: Tokenizer, prompt: list[int], finished: list[int], number: int) -> int:
    """Return the position of a reply's first token. One that joins the prompt's end to the reply counts as that."""
    prompt_text, text = (tokenizer.decode(ids, skip_special_tokens=False) for ids in (prompt, finished))
    if not text.startswith(prompt_text):
        raise ValueError(f"the chat template does not put message {number} after the prompt that asks for it")
    return common_length(prompt, finished)
