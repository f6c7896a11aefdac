"""`/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them."""

from jax_moe.server.endpoints.chat_completions import read_chat_request
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.service import Client, Service
from jax_moe.text.records import FieldError
from jax_moe.textfile import JsonObject

MAX_TOKENS = 1 << 18  # More than a context, since a client counts tokens to learn how many to cut.


def tokenize(service: Service, fields: Fields, client: Client) -> JsonObject:
    """Return the tokens that a generation route would make of the same prompt or messages."""
    service.served_name(fields.take("model", str))
    with_spellings = fields.take("return_token_strs", bool)

    if fields.has("messages"):
        request = read_chat_request(fields)
        fields.finish()
        tokens = service.chat_prompt(request, client, MAX_TOKENS).token_ids
    else:
        text = fields.require("prompt", str)
        add_special_tokens = fields.take("add_special_tokens", bool) is not False
        fields.finish()
        tokens = service.encoder.text(text, add_special_tokens, MAX_TOKENS).token_ids

    spellings = list(map(service.tokenizer.library.id_to_token, tokens)) if with_spellings else None
    return {"count": len(tokens), "max_model_len": service.context, "tokens": tokens, "token_strs": spellings}


def detokenize(service: Service, fields: Fields, client: Client) -> JsonObject:
    service.served_name(fields.take("model", str))
    tokens = fields.require("tokens", list)
    fields.finish()

    if len(tokens) > MAX_TOKENS:
        raise FieldError("tokens", f"can have up to {MAX_TOKENS} items")
    if not all(type(token) is int and 0 <= token < service.vocab_size for token in tokens):
        raise FieldError("tokens", f"must be integers from 0 to {service.vocab_size - 1}")
    return {"prompt": service.tokenizer.decode(tokens, skip_special_tokens=False)}


def tokenizer_info(service: Service) -> JsonObject:
    """Return the checkpoint's `tokenizer_config.json`, with its chat template or the one that replaces it."""
    tokenizer = service.tokenizer
    info = {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer.settings("tokenizer_config.json")
    if template := service.options.chat_template or tokenizer.files.get("chat_template.jinja"):
        info["chat_template"] = template
    return {name: value for name, value in info.items() if not name.endswith(("_file", "_path"))}
