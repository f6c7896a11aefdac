"""Conversations as token ids and back, for training. It needs no weights."""

import functools
import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable

import numpy as np

from jax_moe.config import ModelConfig
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.encoder import PromptEncoder, read_chat_template
from jax_moe.text.harmony import HarmonyReply, speaks_harmony
from jax_moe.text.openai_chat import read_request
from jax_moe.text.prompts import is_integer_list
from jax_moe.text.reply import Reply, message_of
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.text.training.episodes import EpisodeExtender
from jax_moe.text.training.examples import EncodedChat, Messages, encode_example
from jax_moe.textfile import JsonObject, JsonValue

TokenIds = Sequence[int] | np.ndarray
Tools = Sequence[Mapping[str, JsonValue]]

_DECIDED_HERE = ("add_generation_prompt", "continue_final_message")


@runtime_checkable
class _Model(Protocol):
    config: ModelConfig
    tokenizer: Tokenizer


class ChatEncoder:
    """Encodes conversations for training, as `LLM.chat` and the server do for sampling. It can be pickled.

    Args:
        model: A folder, a hub id, a URL, or a model from `jax_moe.load`. No weights are downloaded, read or kept.
        chat_template: As for `LLM`.
        revision: As for `jax_moe.load`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | _Model,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        self._template = read_chat_template(chat_template)
        if isinstance(model, str | os.PathLike):
            # This imports JAX and torch, which a worker that only unpickles an encoder should not wait for.
            from jax_moe.checkpoint.reader import Checkpoint

            model = Checkpoint(model, revision)
        elif not isinstance(model, _Model):
            raise TypeError(f"model must be a folder, a hub id, a URL or a loaded model, not {type(model).__name__}")
        elif revision:
            raise ValueError("a loaded model has its revision already: pass it to jax_moe.load")

        model.tokenizer.require()
        self._tokenizer = model.tokenizer
        self._vocab_size = model.config.vocab_size

    def __getstate__(self) -> dict[str, object]:
        """Leave out the compiled templates and harmony's renderer, which do not pickle and are made again on use."""
        return {name: value for name, value in vars(self).items() if name != "_prompts"}

    @functools.cached_property
    def _prompts(self) -> PromptEncoder:
        # The model's context is no limit here, since a trainer may cut what is too long.
        return PromptEncoder(self._tokenizer, sys.maxsize, self._template)

    def encode(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, JsonValue] | None = None,
        last_reply_only: bool = False,
    ) -> EncodedChat:
        """Return a finished conversation's tokens, and a mask of those that the assistant wrote.

        The mask covers what a sampler would have drawn: each reply, from after its prompt to its stop token.

        Args:
            messages: As for `LLM.chat`. The last is the assistant's. One with a `weight` of 0 is not in the mask.
            last_reply_only: Leave the assistant's earlier messages out of the mask.
        """
        variables = _clock() | _given_variables(tools, chat_template_kwargs)
        return encode_example(self._tokenizer, self._prompts, messages, variables, last_reply_only)

    def parse(self, reply_ids: TokenIds) -> JsonObject:
        """Read sampled tokens into the assistant's message, with the fields that `LLM.chat` would give it.

        Any tokens are a reply. One that is cut off or malformed gives the text and the calls that it has.

        Args:
            reply_ids: The new tokens alone, with the one that stopped them. Without that, the reply is cut off.
        """
        ids = self._checked_ids("reply_ids", reply_ids)
        is_cut_off = not ids or ids[-1] not in self._tokenizer.stop_ids

        tokenizer, params = self._tokenizer, SamplingParams()
        reply = (
            HarmonyReply(tokenizer, params, has_tools=True) if speaks_harmony(tokenizer) else Reply(tokenizer, params)
        )
        parts = reply.read_whole(ids if is_cut_off else ids[:-1], is_cut_off)
        return {"role": "assistant"} | message_of(parts, zlib.crc32(str(ids).encode())).fields()

    def extend(
        self,
        token_ids: TokenIds,
        messages: Messages,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, JsonValue] | None = None,
    ) -> list[int]:
        """Return the same ids, then these messages and the next reply's header.

        Args:
            token_ids: An episode up to the end of its latest reply. With none, the result is its first prompt.
            messages: Those that follow, such as the results of tools or a user's turn.
            tools: As for `LLM.chat`. After the first prompt, they are refused unless they change the new tokens.
            chat_template_kwargs: As for `LLM.chat`, and refused in the same way.
        """
        ids = self._checked_ids("token_ids", token_ids)
        clock, given = _clock(), _given_variables(tools, chat_template_kwargs)
        if not ids:
            return self._prompts.render(read_request(messages, None, None, **clock | given))

        extender = EpisodeExtender(self._tokenizer, self._prompts.render, has_own_template=self._template is not None)
        following = extender.new_tokens(ids, read_request(messages, None, None, **clock | given))
        for name in [name for name, value in given.items() if value is not None]:
            others = {other: value for other, value in given.items() if other != name}
            if extender.gives_same_tokens(following, ids, read_request(messages, None, None, **clock | others)):
                raise ValueError(f"{name} would change none of the new tokens: pass it only for the first prompt")
        return ids + following

    def _checked_ids(self, name: str, given: TokenIds) -> list[int]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        if not is_integer_list(ids):
            raise ValueError(f"{name} must be a list of integers, or an array of them with one axis")

        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocab_size:
                raise ValueError(f"{name} has {token}, which is outside the vocabulary of {self._vocab_size}")
        return list(map(int, ids))


def _clock() -> JsonObject:
    """Read the time once, so that all renderings of one call agree across midnight."""
    now = datetime.now()
    return {"strftime_now": lambda pattern: now.strftime(pattern)}


def _given_variables(tools: Tools | None, chat_template_kwargs: Mapping[str, JsonValue] | None) -> JsonObject:
    variables = {**({} if tools is None else {"tools": tools}), **(chat_template_kwargs or {})}
    if refused := variables.keys() & _DECIDED_HERE:
        raise ValueError(f"{min(refused)} has no meaning here: encode ends with a reply, and extend begins one")
    return variables
