"""The grammar of a whole reply. One for the answer alone would forbid the reasoning and the control tokens."""

from jax_moe.text import grammar
from jax_moe.text.chat import ChatRequest, Tool
from jax_moe.text.harmony.names import builtin_tools

_BUILTIN_RECIPIENTS = {"browser": ("browser.search", "browser.open", "browser.find"), "python": ("python",)}
_NO_PARAMETERS = {"additionalProperties": False}

_SHARED_RULES = f"""
new_message: <|start|> "assistant"
reasoning: <|channel|> "analysis" <|message|> text <|end|> new_message
preamble: <|channel|> "commentary" <|message|> text <|end|> new_message
final: <|channel|> "final" json_type? <|message|> answer <|return|>
call_channel: <|channel|> ("commentary" | "analysis")
json_type: " "? <|constrain|> ("json" | "JSON") | " json"
call_type: json_type | " "? <|constrain|> "code" | " code"
text: {grammar.ANY_TEXT}
object: {grammar.json_expression({"type": "object"})}
"""


def turn_grammar(request: ChatRequest) -> str | None:
    """In Lark. None if the request leaves the reply free."""
    choice = request.tool_choice
    is_free = choice.mode == "auto" and choice.names is None and not any(tool.strict for tool in request.tools)
    if is_free and not request.answer_format:
        return None

    answer = grammar.expression(request.answer_format.structured) if request.answer_format else "text"
    if request.continue_final_message:
        return f"start: answer <|return|>\nanswer: {answer}\n{_SHARED_RULES}"

    bodies = _call_bodies(request)
    rules = [_call_rules(number, recipient, body) for number, (recipient, body) in enumerate(bodies.items())]
    endings = [f"call_{number}" for number in range(len(rules))]
    if choice.mode != "required":
        endings.append("final")

    opening = "" if request.begins_reply else "new_message"
    preamble = "" if request.answer_format else "preamble?"  # It counts as content, which must have the format.
    start = f"start: {opening} reasoning? {preamble} ({' | '.join(endings)})"
    return "\n".join([start, f"answer: {answer}", *rules, _SHARED_RULES])


def _call_bodies(request: ChatRequest) -> dict[str, str]:
    """What may be sent to each recipient."""
    choice = request.tool_choice
    is_required = choice.mode == "required"
    bodies = {f"functions.{tool.name}": _arguments(tool, is_required) for tool in request.callable_tools}

    if choice.mode != "none" and choice.names is None:
        for name in builtin_tools(request):
            bodies |= dict.fromkeys(_BUILTIN_RECIPIENTS[name], "text")
    return bodies


def _arguments(tool: Tool, is_required: bool) -> str:
    """As in vLLM, a call that is required follows its schema even if the tool is not strict, as far as it can."""
    if not tool.strict and not is_required:
        return "object"
    return grammar.json_expression({"type": "object"} | (tool.parameters or _NO_PARAMETERS), lenient=not tool.strict)


def _call_rules(number: int, recipient: str, body: str) -> str:
    to = grammar.literal(f" to={recipient}")
    header = f"({to} call_channel | call_channel {to}) call_type?"
    return f"call_{number}: {header} <|message|> body_{number} <|call|>\nbody_{number}: {body}"
