"""`/tokenize` and `/detokenize`, as vLLM has them."""

from jax_moe.server.endpoints.chat_completions import read_chat_request
from jax_moe.server.fields import Fields
from jax_moe.server.other_fields import finish_request
from jax_moe.server.service import Service
from jax_moe.textfile import JsonObject

MAX_TOKENS = 1 << 18  # More than a context, since a client counts tokens to learn how many to cut.


def tokenize(service: Service, fields: Fields) -> JsonObject:
    """The tokens that a generation route would make of the same prompt or messages."""
    service.served_name(fields.take("model", str))
    with_spellings = fields.take("return_token_strs", bool)

    if fields.has("messages"):
        request = read_chat_request(fields)
        finish_request(fields)
        tokens = service.chat_prompt(request, MAX_TOKENS).token_ids
    else:
        text = fields.require("prompt", str)
        add_special_tokens = fields.take("add_special_tokens", bool, default=True)
        finish_request(fields)
        tokens = service.encoder.text(text, add_special_tokens, MAX_TOKENS).token_ids

    spellings = list(map(service.tokenizer.library.id_to_token, tokens)) if with_spellings else None
    return {"count": len(tokens), "max_model_len": service.context, "tokens": tokens, "token_strs": spellings}


def detokenize(service: Service, fields: Fields) -> JsonObject:
    service.served_name(fields.take("model", str))
    tokens = fields.require("tokens", list)
    finish_request(fields)

    if len(tokens) > MAX_TOKENS:
        fields.refuse("tokens", f"can have up to {MAX_TOKENS} items")
    if not all(type(token) is int and 0 <= token < service.vocab_size for token in tokens):
        fields.refuse("tokens", f"must be integers from 0 to {service.vocab_size - 1}")
    return {"prompt": service.tokenizer.decode(tokens, skip_special_tokens=False)}
