"""The grammar of a whole reply. One for the answer alone would forbid the reasoning and the control tokens."""

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.chat import ChatRequest, Tool
from jax_moe.text.grammar import lark
from jax_moe.text.grammar.lark import Subgrammar
from jax_moe.text.harmony.header import builtin_tools

_BUILTIN_RECIPIENTS = {"browser": ("browser.search", "browser.open", "browser.find"), "python": ("python",)}
_NO_PARAMETERS = {"additionalProperties": False}
_MOST_BEFORE_REQUIRED_CALL = 8  # Messages. A model that wants to answer could otherwise put the call off for ever.

# A message before the last is a thought, on the analysis channel, or a preamble, on the commentary channel.
_SHARED_RULES = f"""
new_message: <|start|> "assistant"
earlier_message: side_channel json_type? <|message|> text <|end|> new_message
final: <|channel|> "final" json_type? <|message|> answer <|return|>
side_channel: <|channel|> ("commentary" | "analysis")
json_type: " "? <|constrain|> ("json" | "JSON") | " json"
call_type: json_type | " "? <|constrain|> "code" | " code"
text: {lark.ANY_TEXT}
"""


def turn_grammar(request: ChatRequest) -> StructuredOutputsParams | None:
    """Return what the whole reply must match, or None if the request leaves it free."""
    choice = request.tool_choice
    is_free = choice.mode == "auto" and choice.names is None and not any(tool.strict for tool in request.tools)
    if is_free and not request.answer_format:
        return None

    rules = [_SHARED_RULES]
    subgrammars = {"object": Subgrammar(StructuredOutputsParams(json_object=True))}
    if request.answer_format:
        subgrammars["answer"] = Subgrammar(request.answer_format.structured)
    else:
        rules.append("answer: text")
    if request.continue_final_message:
        return lark.composed("\n".join(["start: answer <|return|>", *rules]), subgrammars)

    endings = [] if choice.mode == "required" else ["final"]
    for number, (recipient, body) in enumerate(_call_bodies(request).items()):
        if isinstance(body, Subgrammar):
            subgrammars[f"body_{number}"] = body
            body = f"body_{number}"
        rules.append(f"call_{number}: {_call_header(recipient)} <|message|> {body} <|call|>")
        endings.append(f"call_{number}")

    opening = "" if request.begins_reply else "new_message"
    repeats = f"{{0,{_MOST_BEFORE_REQUIRED_CALL}}}" if choice.mode == "required" else "*"
    start = f"start: {opening} earlier_message{repeats} ({' | '.join(endings)})"
    return lark.composed("\n".join([start, *rules]), subgrammars)


def _call_bodies(request: ChatRequest) -> dict[str, Subgrammar | str]:
    """Return what may be sent to each recipient: a tool's schema, or the name of a shared rule."""
    choice = request.tool_choice
    is_required = choice.mode == "required"
    bodies = {f"functions.{tool.name}": _arguments(tool, is_required) for tool in request.callable_tools}

    if choice.mode != "none" and choice.names is None:
        for name in builtin_tools(request):
            bodies |= dict.fromkeys(_BUILTIN_RECIPIENTS[name], "text")
    return bodies


def _arguments(tool: Tool, is_required: bool) -> Subgrammar | str:
    """Return what a call's arguments must match. As in vLLM, a required call follows its schema where it can."""
    if not tool.strict and not is_required:
        return "object"
    schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
    return Subgrammar(StructuredOutputsParams(json=schema), lenient=not tool.strict)


def _call_header(recipient: str) -> str:
    to = lark.literal(f" to={recipient}")
    return f"({to} side_channel | side_channel {to}) call_type?"
