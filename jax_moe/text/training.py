"""A conversation as a training example: its tokens, and which of them the assistant wrote."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

import numpy as np

from jax_moe.config import ModelConfig
from jax_moe.text.chat import Message, read_messages
from jax_moe.text.encoder import PromptEncoder, read_chat_template
from jax_moe.text.harmony import speaks_harmony
from jax_moe.text.harmony.tokens import CHANNEL, END, RETURN, START
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonValue

Messages = Sequence[Mapping[str, JsonValue]]

_DECIDED_HERE = ("add_generation_prompt", "continue_final_message")


class EncodedChat(NamedTuple):
    token_ids: np.ndarray  # int32 [time]
    assistant_mask: np.ndarray  # bool [time]. `Model.logprobs` scores the tokens after the first: see `[1:]`.


class _Model(Protocol):
    config: ModelConfig
    tokenizer: Tokenizer


class _Render(Protocol):
    def __call__(self, messages: Messages, **variables: JsonValue) -> list[int]: ...


class ChatEncoder:
    """Encodes conversations for training, as `LLM.chat` and the server do for sampling.

    Args:
        model: From `jax_moe.load`. Its weights are neither used nor kept.
        chat_template: As for `LLM`.
    """

    def __init__(self, model: _Model, *, chat_template: str | os.PathLike[str] | None = None) -> None:
        self._tokenizer = model.tokenizer
        self._prompts = PromptEncoder(model.tokenizer, model.config.context_length, read_chat_template(chat_template))

    def encode(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, JsonValue]] | None = None,
        chat_template_kwargs: Mapping[str, JsonValue] | None = None,
        last_reply_only: bool = False,
    ) -> EncodedChat:
        """The mask covers what a sampler would have drawn: each reply, from after its prompt to its stop token.

        Args:
            messages: As for `LLM.chat`. The last is the assistant's.
            last_reply_only: Leave the assistant's earlier messages out of the mask.
        """
        parsed = read_messages(messages)
        if len(parsed) < 2 or parsed[-1].role != "assistant":
            raise ValueError("a conversation to train on must end with the assistant's reply to an earlier message")

        variables = {"tools": tools, **(chat_template_kwargs or {})}
        if refused := variables.keys() & _DECIDED_HERE:
            raise ValueError(f"{min(refused)} has no meaning for a finished conversation")

        def render(messages: Messages, **more: JsonValue) -> list[int]:
            return self._prompts.encode({"messages": messages}, **more | variables).token_ids

        encode = _encode_harmony if speaks_harmony(self._tokenizer) else _encode_with_template
        return encode(self._tokenizer, render, messages, parsed, last_reply_only)


def _encode_harmony(
    tokenizer: Tokenizer, render: _Render, messages: Messages, parsed: Sequence[Message], last_reply_only: bool
) -> EncodedChat:
    if parsed[-1].tool_calls:
        ids = render(messages, add_generation_prompt=False)
    else:  # As history, the answer would lose its reasoning and end in <|end|>.
        ids = [*render(messages, continue_final_message=True), RETURN]

    mask = _harmony_mask(tokenizer, ids)
    if last_reply_only:
        mask[: len(render(messages[:-1]))] = False
    return EncodedChat(np.array(ids, np.int32), mask)


def _harmony_mask(tokenizer: Tokenizer, ids: list[int]) -> np.ndarray:
    """Reads the headers, which users' text cannot forge."""
    opening = [START, *tokenizer.encode("assistant", whole_prompt=False)]
    final = [CHANNEL, *tokenizer.encode("final", whole_prompt=False)]
    starts = [position for position, token in enumerate(ids) if token == START]

    mask = np.zeros(len(ids), bool)
    is_within_reply = False
    for start, end in itertools.pairwise([*starts, len(ids)]):
        message = ids[start:end]
        if message[: len(opening)] != opening:
            is_within_reply = False
            continue

        # The prompt ends with the opening of a reply's first message. The model writes those of the others.
        mask[start if is_within_reply else start + len(opening) : end] = True
        is_answer = message[: len(opening + final)] == opening + final
        is_within_reply = message[-1] == END and not is_answer
        if message[-1] == END and is_answer:  # It stands for the <|return|> that was drawn, and stops no sampler.
            mask[end - 1] = False
    return mask


def _encode_with_template(
    tokenizer: Tokenizer, render: _Render, messages: Messages, parsed: Sequence[Message], last_reply_only: bool
) -> EncodedChat:
    """Finds each reply between the rendering of its prompt, and that of the conversation up to its end."""
    now = datetime.now()  # Read once, so that the renderings agree across midnight.

    def tokens_of(messages: Messages, is_prompt: bool = False) -> list[int]:
        return render(messages, add_generation_prompt=is_prompt, strftime_now=lambda pattern: now.strftime(pattern))

    ids = tokens_of(messages)
    replies = [index for index, message in enumerate(parsed) if message.role == "assistant" and index > 0]

    mask = np.zeros(len(ids), bool)
    for index in replies[-1:] if last_reply_only else replies:
        finished = tokens_of(messages[: index + 1])
        if parsed[index].tool_calls:
            _check_calls_are_shown(tokens_of, messages[: index + 1], finished)

        start = _start_of_reply(tokenizer, tokens_of(messages[:index], is_prompt=True), finished, index + 1)
        stops = (position + 1 for position in range(start, len(finished)) if finished[position] in tokenizer.stop_ids)
        end = next(stops, len(finished))
        if ids[:end] != finished[:end]:
            raise ValueError(
                f"the chat template renders the conversation up to message {index + 1} differently once more follow: "
                "encode it up to each reply, with last_reply_only=True"
            )
        mask[start:end] = True
    return EncodedChat(np.array(ids, np.int32), mask)


def _check_calls_are_shown(tokens_of: Callable[[Messages], list[int]], messages: Messages, ids: list[int]) -> None:
    """Or else the model would learn to say nothing where it should call a tool."""
    if tokens_of([*messages[:-1], {**messages[-1], "tool_calls": None}]) == ids:
        raise ValueError(f"the chat template leaves out the tool_calls of message {len(messages)}")


def _start_of_reply(tokenizer: Tokenizer, prompt: list[int], finished: list[int], number: int) -> int:
    """A token that joins the prompt's last characters to the reply's first belongs to the reply."""
    prompt_text, text = (tokenizer.decode(ids, skip_special_tokens=False) for ids in (prompt, finished))
    if not text.startswith(prompt_text):
        raise ValueError(f"the chat template does not put message {number} after the prompt that asks for it")

    differences = (position for position, (a, b) in enumerate(zip(prompt, finished, strict=False)) if a != b)
    return next(differences, len(prompt))
