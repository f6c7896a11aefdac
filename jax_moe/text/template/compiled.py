"""One chat template, ready to render."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import nodes

from jax_moe.text.chat import ROLES
from jax_moe.text.template.marks import Marker, compile_marked
from jax_moe.text.template.sandbox import Sandbox
from jax_moe.text.tokenizer import Spelling, Tokenizer

_BLANK = "x"


class Rendered(NamedTuple):
    text: str
    control_tokens: list[Spelling]  # Those that the template wrote. Any other spelling in the text is text.


class CompiledTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._control_pattern = tokenizer.control_pattern
        self._plain = Sandbox().from_string(source, dict(special_tokens))
        self._marker = Marker(tokenizer)
        self._marked = compile_marked(source, special_tokens, self._marker)

        tree = Sandbox().parse(source)
        self._reads_tools = any(node.name == "tools" for node in tree.find_all(nodes.Name))
        # Every name under which the template could look something up.
        self._field_names = {node.attr for node in tree.find_all(nodes.Getattr)}
        self._field_names |= {node.value for node in tree.find_all(nodes.Const)}

    def render(self, variables: Mapping[str, object]) -> Rendered:
        if variables.get("tools") and not self._reads_tools:
            raise ValueError("it never reads tools, so the model would not be told of them")

        now = datetime.now()  # Read once, so that the two renderings agree.
        variables = {"strftime_now": lambda pattern: now.strftime(pattern), **variables}

        text = self._plain.render(variables)
        marked = self._marked.render(variables)
        if self._marker.unmark(marked) != text:
            raise ValueError("it takes its control tokens apart, so they cannot be told from the messages' text")

        control_tokens: list[Spelling] = []
        assembled: set[str] | None = None
        for start, spelling in self._marker.find(marked):
            if control_tokens and start < control_tokens[-1].end:
                continue
            if spelling and text.startswith(spelling, start):
                control_tokens.append(Spelling(start, spelling))
            elif found := self._control_pattern.match(text, start):
                # The template began this one, but users' text may have completed it.
                if assembled is None:
                    assembled = self._assembled_without_text(variables)
                if found[0] in assembled:
                    control_tokens.append(Spelling(start, found[0]))
        return Rendered(text, control_tokens)

    def _assembled_without_text(self, variables: Mapping[str, object]) -> set[str]:
        """Return the control tokens that the template puts together from fragments when all users' text is blank."""
        blanked = {name: _blanked(value, self._field_names) for name, value in variables.items()}
        # Whole spellings stay marked, and so are not found.
        text = self._marker.unmark_fragments(self._marked.render(blanked))
        return set(self._control_pattern.findall(text))


def _blanked(value: Any, field_names: Collection[object]) -> Any:
    """Return a copy with no text left but roles, and the names of fields that the template knows."""
    if isinstance(value, str):
        return _BLANK if value else ""
    if isinstance(value, list | tuple):
        return [_blanked(item, field_names) for item in value]
    if not isinstance(value, Mapping):
        return value

    blanked = {}
    for name, item in value.items():
        is_role = name == "role" and item in ROLES
        blanked[name if name in field_names else _BLANK] = item if is_role else _blanked(item, field_names)
    return blanked
