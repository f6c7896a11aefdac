"""GPT-OSS's reply, read into its reasoning, content and tool calls."""

from collections.abc import Sequence

from jax_moe.sampling_params import SamplingParams
from jax_moe.text.detokenizer import Detokenizer
from jax_moe.text.harmony.header import Header, split_unended
from jax_moe.text.harmony.tokens import CALL, CHANNEL, END, FIRST_CONTROL, MESSAGE, RETURN, START
from jax_moe.text.reply import Part, ReplyParser
from jax_moe.text.tokenizer import Tokenizer

_ANSWER = Header("final", None)


class HarmonyReply(ReplyParser):
    """Parses what follows `<|start|>assistant`. It takes any tokens at all.

    The parser of `openai-harmony` raises on some headers that GPT-OSS writes, and drops the text after others. Here,
    text outside a proper message is the content, unless the reply also has a proper answer or call.

    Args:
        has_tools: Without tools nobody could answer a call, so one that the model makes up counts as reasoning.
        has_format: The content must match a schema or grammar, so a preamble counts as reasoning.
        continues_answer: The prompt ends inside the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        *,
        has_tools: bool,
        has_format: bool = False,
        continues_answer: bool = False,
    ) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._params = params
        self._has_tools = has_tools
        self._reasoning_channels = ("analysis", "commentary") if has_format else ("analysis",)

        self._position = 0  # Of the latest token.
        self._header: list[int] = []
        self._is_on_unknown_channel = False  # Then `_header` holds the message's body too.
        self._body: Detokenizer | None = None  # Of the last part, while that is open.
        self._stray_texts: list[str] = []
        self._has_answered = False
        if continues_answer:
            self._open_part(_ANSWER)

    def add(self, position: int, token: int) -> None:
        self._position = position
        if token in (START, END, RETURN, CALL):
            self._end_message(is_cut_off=False)
            self._header = [START] if token == START else []
        elif self._body is None or token == CHANNEL:
            self._close_part(is_cut_off=False)
            self._add_to_header(token)
        elif token < FIRST_CONTROL:
            self.parts[-1].positions.append(position)
            self._add_text(token)

    def extend(self, position: int, tokens: Sequence[int]) -> None:
        if self._body is not None and tokens and max(tokens) < FIRST_CONTROL:  # All go to the open part.
            self._position = position + len(tokens) - 1
            self.parts[-1].positions += range(position, position + len(tokens))
            self.parts[-1].text += self._body.extend(tokens)
        else:
            for at, token in enumerate(tokens, position):
                self.add(at, token)

    def close(self, is_cut_off: bool) -> None:
        self._end_message(is_cut_off)
        if self._stray_texts and not self._has_answered:
            self._add_whole_part(_ANSWER, "\n".join(self._stray_texts), is_cut_off)

    def _add_to_header(self, token: int) -> None:
        if token == CHANNEL and self._is_on_unknown_channel:
            self._end_message(is_cut_off=False)

        if token == MESSAGE and not self._is_on_unknown_channel:
            header = Header.read(self._header_text())
            if header.is_known:
                self._header = []
                self._open_part(header)
                return
            self._is_on_unknown_channel = True
        self._header.append(token)

    def _header_text(self) -> str:
        return self._tokenizer.decode(self._header, skip_special_tokens=False)

    def _end_message(self, is_cut_off: bool) -> None:
        self._close_part(is_cut_off)
        if self._is_on_unknown_channel:
            header = _ANSWER
            text = self._tokenizer.decode(self._header[self._header.index(MESSAGE) :], skip_special_tokens=True)
        else:
            header, text = split_unended(self._header_text(), is_cut_off)
        self._header = []
        self._is_on_unknown_channel = False

        is_call = header.recipient and (text or not is_cut_off)
        if is_call or (text and header.channel == "analysis"):
            self._add_whole_part(header, text, is_cut_off)
        elif text:
            self._stray_texts.append(text)

    def _add_whole_part(self, header: Header, text: str, is_cut_off: bool) -> None:
        self._open_part(header)
        for token in self._tokenizer.encode(text):
            if not self.stop_string:
                self._add_text(token)
        self._close_part(is_cut_off)

    def _open_part(self, header: Header) -> None:
        if header.recipient and self._has_tools:
            part = Part("call", header.recipient.removeprefix("functions."), recipient=header.recipient)
        elif header.recipient or header.channel in self._reasoning_channels:
            part = Part("reasoning")
        else:
            part = Part("content", is_preamble=header.channel == "commentary")
        self.parts.append(part)

        is_answer = part.kind == "content" and not part.is_preamble
        self._has_answered |= is_answer or part.kind == "call"
        self._body = Detokenizer(self._tokenizer, self._params, heeds_stop_strings=is_answer)

    def _add_text(self, token: int) -> None:
        assert self._body is not None
        self.parts[-1].text += self._body.add(self._position, token)
        self.stop_string = self._body.stop_string

    def _close_part(self, is_cut_off: bool) -> None:
        if self._body is None:
            return

        part = self.parts[-1]
        part.text += self._body.close()
        self.stop_string = self._body.stop_string
        self._body = None
        if part.kind == "call" and not part.text.strip() and not is_cut_off:
            part.text += "{}"  # Clients parse the arguments as JSON.
