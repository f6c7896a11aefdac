"""From a prompt in any form to its tokens. `LLM`, `generate` and the server all go through here."""

import dataclasses
import logging
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams
from jax_moe.text.chat import ChatFormat, ChatRequest
from jax_moe.text.harmony import HarmonyFormat, speaks_harmony
from jax_moe.text.openai_chat import read_request
from jax_moe.text.prompts import CHAT_FIELDS, PromptTooLongError, check_form, checked_text
from jax_moe.text.reply import Reply, ReplyParser
from jax_moe.text.template import TemplateFormat
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonValue, read_text

logger = logging.getLogger(__name__)

_COUNTED_AT_ONCE = 1 << 17  # Characters.
_COUNTING_SLACK = 1.05  # A text in pieces can have a few more tokens than the whole.
_MAX_TEMPLATE_BYTES = 16 << 20


class Chat(NamedTuple):
    """What a prompt was rendered from, which decides how its reply is read."""

    format: ChatFormat
    request: ChatRequest
    grammar: StructuredOutputsParams | None  # Of the whole reply.


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    chat: Chat | None = None
    cache_salt: str | None = None  # Only prompts with the same salt share the prefix cache.

    def constrained(self, params: SamplingParams) -> SamplingParams:
        """Return the parameters for the engine. In a chat, the whole reply's grammar replaces the answer's format."""
        grammar = self.chat and self.chat.grammar
        return dataclasses.replace(params, structured_outputs=grammar) if grammar else params

    @property
    def bad_words(self) -> Sequence[Sequence[int]]:
        """The runs of tokens that a reply must not hold, unless a grammar rules them out."""
        return self.chat.format.bad_words(self.chat.request) if self.chat and not self.chat.grammar else ()

    def parser(self, tokenizer: Tokenizer, params: SamplingParams) -> ReplyParser:
        """Return a parser for one completion of this prompt."""
        if self.chat and params.detokenize:
            return self.chat.format.parser(self.chat.request, params)
        return Reply(tokenizer, params)


class PromptEncoder:
    """Turns text, token ids or a conversation into a `Prompt`.

    Args:
        context: A text that has far more tokens than this is refused before all of it is tokenised.
        chat_template: The source of a Jinja template, to take the place of the model's own chat format.
        parse_special_tokens: Read the control tokens that a text prompt spells. Messages stay text all the same.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: int, chat_template: str | None = None, parse_special_tokens: bool = False
    ) -> None:
        template = TemplateFormat(tokenizer, chat_template)
        self.chat_format: ChatFormat = template
        if speaks_harmony(tokenizer):
            self.chat_format = HarmonyFormat(tokenizer, template.render if chat_template else None)
        self.parse_special_tokens = parse_special_tokens
        self._tokenizer = tokenizer
        self._context = context
        self._mentioned: set[str] = set()  # Control tokens that a warning has named.

    def encode(
        self,
        fields: Mapping[str, JsonValue],
        structured: StructuredOutputsParams | None = None,
        /,
        **variables: JsonValue,
    ) -> Prompt:
        """Encode one of the `FORMS`. In a chat, `structured` is the answer's format, and `variables` the template's."""
        check_form(fields)
        if "messages" in fields:
            variables |= {name: fields[name] for name in CHAT_FIELDS if name in fields}
            prompt = self.chat(read_request(fields["messages"], fields.get("tool_choice"), structured, **variables))
            prompt = prompt._replace(text=self._tokenizer.decode(prompt.token_ids, skip_special_tokens=False))
        elif "prompt" in fields:
            prompt = self.text(fields["prompt"])
        else:
            prompt = Prompt(None, list(map(operator.index, fields["prompt_token_ids"])))
        return prompt._replace(cache_salt=fields.get("cache_salt"))

    def chat(self, request: ChatRequest, max_tokens: int = 0) -> Prompt:
        """Encode a conversation for sampling. `max_tokens` lets a prompt pass that is longer than the context."""
        token_ids = self.render(request, max_tokens)
        return Prompt(None, token_ids, Chat(self.chat_format, request, self.chat_format.grammar(request)))

    def render(self, request: ChatRequest, max_tokens: int = 0) -> list[int]:
        """Return a conversation's tokens, with nothing that only sampling needs."""
        self._refuse_far_too_long(checked_text(request), max(max_tokens, self._context))
        return self.chat_format.render(request)

    def text(self, text: str, add_special_tokens: bool = True, max_tokens: int = 0) -> Prompt:
        """Encode a text. The special tokens to add are those that the tokenizer puts around a prompt, if any."""
        self._refuse_far_too_long(text, max(max_tokens, self._context))
        control = None if self.parse_special_tokens else self._tokenizer.control_pattern.search(text)
        if control and control[0] not in self._mentioned:
            self._mentioned.add(control[0])
            option = "parse_special_tokens (--parse-special-tokens)"
            logger.warning("%s in a prompt is plain text; %s makes it a control token", control[0], option)

        parses = self.parse_special_tokens
        return Prompt(text, self._tokenizer.encode(text, whole_prompt=add_special_tokens, parse_control_tokens=parses))

    def _refuse_far_too_long(self, text: str, limit: int) -> None:
        """Count a long text's tokens piece by piece. `check_token_ids` refuses one that is only a little too long."""
        count = 0
        for start in range(0, len(text) - _COUNTED_AT_ONCE, _COUNTED_AT_ONCE):
            piece = text[start : start + _COUNTED_AT_ONCE]
            ids = self._tokenizer.encode(piece, parse_control_tokens=self.parse_special_tokens)
            count += len(ids)
            if count > _COUNTING_SLACK * limit:
                raise PromptTooLongError(f"the prompt has more than {limit} tokens, and so does not fit")


def read_chat_template(given: str | os.PathLike[str] | None) -> str | None:
    """Return a template's source. `given` is either that source, or the path of a file that holds it."""
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given

    path = Path(given).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"the chat template {os.fspath(given)!r:.200} is neither a file nor Jinja")
    source = read_text(path, _MAX_TEMPLATE_BYTES)
    if not source.strip():
        raise ValueError(f"the chat template {path} is empty")
    return source
