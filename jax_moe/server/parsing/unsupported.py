"""The fields of OpenAI's and vLLM's requests for which we have no feature."""

from jax_moe.text.records import LABELS
from jax_moe.validation import Lacking

# They label, cache or schedule a request, and cannot change its answer.
WITHOUT_EFFECT = (
    *LABELS,
    "user",
    "safety_identifier",
    "request_id",
    "session_id",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "spaces_between_special_tokens",
    "parallel_tool_calls",  # A reply ends at its first call, which suits both values.
    "max_tool_calls",  # It counts only the tools that a server runs itself.
)

# These are accepted only with the value that asks for nothing.
LACKING = {
    "allowed_token_ids": Lacking(None, "raise those tokens with logit_bias"),
    "background": Lacking(False, "stream the response, or wait for it"),
    "bad_words": Lacking([], "lower their tokens with logit_bias"),
    "chat_template": Lacking(None, "start the server with --chat-template"),
    "conversation": Lacking(None, "use previous_response_id"),
    "documents": Lacking([], "put them in a message, or in chat_template_kwargs"),
    "echo": Lacking(False, "use /v1/completions"),
    "function_call": Lacking("auto", "use tool_choice"),
    "functions": Lacking([], "use tools"),
    "guided_choice": Lacking(None, "use structured_outputs.choice"),
    "guided_grammar": Lacking(None, "use structured_outputs.grammar"),
    "guided_json": Lacking(None, "use structured_outputs.json"),
    "guided_regex": Lacking(None, "use structured_outputs.regex"),
    "include_reasoning": Lacking(True, "only the chat routes tell reasoning from the answer"),
    "length_penalty": Lacking(1, "there is no beam search, so sample several completions with n"),
    "modalities": Lacking(["text"], "the model writes only text"),
    "priority": Lacking(0, "requests run in the order in which they arrive"),
    "prompt_logprobs": Lacking(None, "use /v1/completions or /v1/chat/completions"),
    "return_tokens_as_token_ids": Lacking(False, "use /v1/completions or /v1/chat/completions"),
    "suffix": Lacking("", "the model can only continue a text"),
    "truncate_prompt_tokens": Lacking(None, "shorten the prompt; /tokenize counts its tokens"),
    "truncation": Lacking("disabled", "shorten the input; /tokenize counts its tokens"),
    "use_beam_search": Lacking(False, "sample several completions with n"),
    "verbosity": Lacking("medium", "ask for a length in the instructions"),
}
