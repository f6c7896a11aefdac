"""Small requests for each generation route."""

from tests.support.checkpoints import tokens

MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPT = tokens(20).tolist()
IDS = {"ignore_eos": True, "return_token_ids": True}
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {
    CHAT: {"messages": MESSAGES, "max_tokens": 2},
    TEXT: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
}
