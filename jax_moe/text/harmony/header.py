"""A message's header: reading the model's, which do not always keep to the format, and checking the names in ours."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.text.chat import ChatRequest

CHANNELS = ("analysis", "commentary", "final")
BUILTIN_TOOLS = ("browser", "python")
MAX_NAME_LENGTH = 128

_NAME = re.compile(rf"[\w.-]{{1,{MAX_NAME_LENGTH}}}")
_CHANNEL_TOKEN = "<|channel|>"
_NOT_TOOLS = ("assistant", "user", "all")
_ROLE = re.compile(r"<\|start\|>\s*(?:assistant\b)?")
_RECIPIENT = re.compile(r"\bto=([\w.-]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|)")
_CONTROL = re.compile(r"<\|\w+\|>")

# What a header is made of. Whatever follows the last of these pieces is text.
_PIECES = re.compile(
    r"""(?: \s*<\|channel\|> \s*(?:final | (?:analysis|commentary) (?:\s+(?:json|code)\b)?)?
          | \s*<\|constrain\|> \s*\w*
          | \s*to=[\w.-]+ (?:\s+(?:json|code)\b)?
        )*""",
    re.VERBOSE,
)


class Header(NamedTuple):
    channel: str | None  # Empty if harmony has no such channel.
    recipient: str | None  # A tool, with its namespace.

    @classmethod
    def read(cls, text: str) -> "Header":
        """Read the channel and the recipient. Ahead of the channel, a recipient counts only if it stands first."""
        lead, _, rest = _without_role(text).partition(_CHANNEL_TOKEN)
        found = _RECIPIENT.match(lead.lstrip()) or _RECIPIENT.search(rest)
        recipient = found[1] if found and found[1] not in _NOT_TOOLS else None

        channels = _CHANNEL.findall(text)
        return cls(channels[-1] if channels else None, recipient)

    @property
    def is_known(self) -> bool:
        return self.channel != "" or self.recipient is not None


def split_unended(text: str, is_cut_off: bool) -> tuple[Header, str]:
    """Split a header that no `<|message|>` has ended into the header proper and the text after it."""
    text = _without_role(text)
    may_be_header = is_cut_off or text.lstrip().startswith(("<|", "to=functions.")) or _CHANNEL_TOKEN in text
    found = _PIECES.match(text)
    pieces = found[0] if found and may_be_header else ""

    rest = _CONTROL.sub("", text.removeprefix(pieces)).strip()
    if is_cut_off and any(word.startswith(rest) for word in ("to=", *(CHANNELS if pieces else ()))):
        rest = ""
    return Header.read(pieces), rest


def _without_role(text: str) -> str:
    found = _ROLE.match(text)
    return text[found.end() :] if found else text


def builtin_tools(request: ChatRequest) -> Sequence[str]:
    names = request.template_variables.get("builtin_tools") or ()
    if not isinstance(names, list | tuple) or not all(name in BUILTIN_TOOLS for name in names):
        raise ValueError(f"builtin_tools must be a list of {' and '.join(BUILTIN_TOOLS)}, not {names!r:.80}")
    return names


def checked_name(name: str, what: str) -> str:
    """Return a name that is safe in a header, where other text could pass for a recipient or a channel."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{what} must be up to {MAX_NAME_LENGTH} letters, digits, '_', '-' and '.', not {name!r:.80}")
    return name
