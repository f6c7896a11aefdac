"""Tells the control tokens that a template writes from those that users' text spells.

A template may cut, join or change users' text in any way, so that text is left alone. Instead a copy of the template
is made, whose own control tokens carry a secret mark. The copy renders the same prompt, and the marks show which
spellings in it are the template's.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.nodes import EvalContext
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from jax_moe.text.template.sandbox import Sandbox
from jax_moe.text.tokenizer import Tokenizer

# A mark is digits, which JSON and changes of case leave as they are: a secret, and then the number of a spelling.
_SECRET_DIGITS = 32
_NUMBER_DIGITS = 7
_FRAGMENT = 0  # The number for what may only begin a control token, as `<|` does in `<|{{ role }}|>`.

# The methods of a string whose first argument is text to look for.
_SEARCHES = re.compile(r"r?(split|partition|find|index)|replace|count|(starts|ends)with|remove(pre|suf)fix|[lr]?strip")


class Mark(NamedTuple):
    start: int  # In the text without marks.
    spelling: str | None  # None for a fragment.


class Marker:
    """Puts a secret mark after the first character of each spelling of a control token, and finds the marks again."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._secret = f"{secrets.randbelow(10**_SECRET_DIGITS):0{_SECRET_DIGITS}}"
        self._mark_pattern = re.compile(rf"{self._secret}(\d{{{_NUMBER_DIGITS}}})")
        self._spellings = dict(enumerate(tokenizer.control_tokens, start=_FRAGMENT + 1))
        self._numbers = {spelling: number for number, spelling in self._spellings.items()}

        # A fragment goes on as a spelling does, or with a field to format, or not at all.
        beginnings = {(spelling[0], spelling[1:2]) for spelling in tokenizer.control_tokens}
        fragments = [rf"{re.escape(first)}(?={re.escape(second)}|[{{%]|\Z)" for first, second in beginnings]
        self._spelling_or_fragment = re.compile("|".join([tokenizer.control_pattern.pattern, *fragments]))

    def mark(self, text: str) -> str:
        def marked(found: re.Match[str]) -> str:
            number = self._numbers.get(found[0], _FRAGMENT)
            return found[0][0] + self._mark(number) + found[0][1:]

        return self._spelling_or_fragment.sub(marked, text)

    def unmark(self, value: Any) -> Any:
        """Remove the marks from a string, or from each string in a list."""
        if isinstance(value, str):
            return self._mark_pattern.sub("", value)
        if type(value) in (list, tuple):
            return type(value)(map(self.unmark, value))
        return value

    def unmark_fragments(self, marked: str) -> str:
        return marked.replace(self._mark(_FRAGMENT), "")

    def find(self, marked: str) -> list[Mark]:
        marks = []
        for earlier, found in enumerate(self._mark_pattern.finditer(marked)):
            start = found.start() - earlier * len(found[0]) - 1
            marks.append(Mark(start, self._spellings.get(int(found[1]))))
        return marks

    def _mark(self, number: int) -> str:
        return f"{self._secret}{number:0{_NUMBER_DIGITS}}"


def compile_marked(source: str, special_tokens: Mapping[str, str], marker: Marker) -> jinja2.Template:
    sandbox = _MarkedSandbox(marker)
    tree = _MarkStrings(marker).visit(sandbox.parse(source))
    tree.set_environment(sandbox)
    return sandbox.from_string(tree, {name: marker.mark(token) for name, token in special_tokens.items()})


class _MarkStrings(NodeTransformer):
    """Marks the template's text and strings. Comparisons see them without their marks."""

    def __init__(self, marker: Marker) -> None:
        self._marker = marker

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.TemplateData):
            node.data = self._marker.mark(node.data)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = self._marker.mark(node.value)
        elif isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = nodes.Filter(node.expr, "unmark", [], [], None, None, lineno=node.expr.lineno)
        return node


class _MarkedSandbox(Sandbox):
    """A sandbox in which searching for a marked string still finds it in users' text, which has no marks."""

    def __init__(self, marker: Marker) -> None:
        super().__init__()
        self._marker = marker
        self.filters["unmark"] = marker.unmark
        self.filters["replace"] = self._replace

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and _SEARCHES.fullmatch(function.__name__) and args:
            args = (self._as_found_in(text, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)

    @jinja2.pass_eval_context
    def _replace(self, context: EvalContext, text: str, old: str, new: str, count: int | None = None) -> str:
        return jinja2.filters.do_replace(context, text, self._as_found_in(str(text), old), new, count)

    def _as_found_in(self, text: str, wanted: Any) -> Any:
        if isinstance(wanted, tuple):
            return tuple(self._as_found_in(text, each) for each in wanted)
        if isinstance(wanted, str) and wanted not in text:
            return self._marker.unmark(wanted)
        return wanted
