"""The header of a message from the model, which does not always keep to the format."""

import re
from typing import NamedTuple

CHANNELS = ("analysis", "commentary", "final")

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
        """Ahead of the channel, a recipient can only stand first."""
        lead, _, rest = _without_role(text).partition(_CHANNEL_TOKEN)
        found = _RECIPIENT.match(lead.lstrip()) or _RECIPIENT.search(rest)
        recipient = found[1] if found and found[1] not in _NOT_TOOLS else None

        channels = _CHANNEL.findall(text)
        return cls(channels[-1] if channels else None, recipient)

    @property
    def is_known(self) -> bool:
        return self.channel != "" or self.recipient is not None


def split_unended(text: str, is_cut_off: bool) -> tuple[Header, str]:
    """A header that no `<|message|>` has ended, and the text that it has swallowed."""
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
