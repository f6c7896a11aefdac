"""Which requests the server takes, and how it refuses the others."""

import asyncio
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import greedy_of
from tests.support.requests import CHAT, GOOD, IDS, MESSAGES, PROMPT, RESPONSES, TEXT

BAD = [
    (TEXT, b"{", 400, "not valid JSON"),
    (TEXT, b"\xff\xfe\xfa", 400, "not valid JSON"),
    (TEXT, b"[]", 400, "must be a JSON object"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "NaN is not a JSON number"),
    (TEXT, b'{"prompt": "a", "temperature": 1e999}', 400, "the number 1e999 is too large"),
    (RESPONSES, b'{"input": "a", "tools": [{"name": "f", "parameters": {"maximum": -1e999}}]}', 400, "is too large"),
    (TEXT, b"[" * 1_000_000, 400, "nested more than 64"),
    (TEXT, b'{"metadata": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested more than 64"),
    (TEXT, {"temperature": 10**400}, 400, "temperature must be"),
    (TEXT, {"prompt": "\ud800"}, 400, "lone surrogate"),
    (TEXT, {"prompt": ""}, 400, "the prompt is empty"),
    (TEXT, {"prompt": [1, "a"]}, 400, "list of integers"),
    (TEXT, {"prompt": [261]}, 400, "outside the vocabulary"),
    (TEXT, {"prompt": [1] * 64}, 400, "no room in the context of 64"),
    (TEXT, {"prompt": "a " * 4_000_000}, 400, "more than 64 tokens"),
    (TEXT, {"prompt": "a" * (9 << 20)}, 413, "limit of 8 MiB"),
    (TEXT, {"n": 10**9}, 400, "n must be"),
    (TEXT, {"n": 600, "prompt": ["a", "b"]}, 400, "up to 1024 completions"),
    (TEXT, {"max_tokens": "3"}, 400, "max_tokens must be an integer"),
    (TEXT, {"stream": 1}, 400, "stream must be true or false"),
    (TEXT, {"stop": ["a"] * 65}, 400, "stop can have up to 64"),
    (TEXT, {"logit_bias": {"261": 1}}, 400, "logit_bias has the token id 261"),
    (TEXT, {"min_tokens": 3}, 400, "min_tokens must be at most max_tokens (2), not 3"),
    (TEXT, {"colour": "red"}, 400, "colour is not supported: leave it out"),
    (TEXT, {"best_of": 3}, 400, "best_of = 3 is not supported"),
    (TEXT, {"use_beam_search": True}, 400, "use_beam_search = true is not supported, only false: sample"),
    (TEXT, {"model": "other"}, 404, "is not served here"),
    (CHAT, {"messages": []}, 400, "at least one message"),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, 'messages[0].role = "king" is not supported'),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content is missing"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, '"image_url" is not supported'),
    (CHAT, {"response_format": {"type": "yaml"}}, 400, "response_format.type = "),
    (CHAT, {"response_format": {"type": "json_schema"}}, 400, "response_format.json_schema.schema is missing"),
    (CHAT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, 400, "one of the two"),
    (TEXT, {"structured_outputs": {"json": {"uniqueItems": True}}}, 400, "uniqueItems"),
    (TEXT, {"structured_outputs": {"structural_tag": "a"}, "stream": True}, 400, "structural_tag is not supported"),
    (TEXT, {"guided_json": {}}, 400, "use structured_outputs.json"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}, "stream": True}, 400, '"not"'),
    (CHAT, {"tool_choice": "required"}, 400, "there are no tools"),
    (CHAT, {"tool_choice": "any"}, 400, 'tool_choice = "any" is not supported, only "auto" or "none" or "required"'),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, 400, "not among the tools"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools need GPT-OSS's harmony"),
    (TEXT, {"stop": ["a", ""]}, 400, "stop must be strings that are not empty"),
    (CHAT, {"reasoning_effort": "low"}, 400, "needs GPT-OSS's harmony"),
    (RESPONSES, {"previous_response_id": "resp_1"}, 404, "'resp_1' is not known"),
    (RESPONSES, {"truncation": "auto"}, 400, "shorten the input"),
    (CHAT, {"chat_template": "{{ 1 }}"}, 400, "start the server with --chat-template"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, 400, "cannot both be true"),
    ("/tokenize", b"{}", 400, "prompt is missing"),
    ("/detokenize", b'{"tokens": [-1]}', 400, "tokens must be integers from 0 to 260"),
    (RESPONSES, {"tools": [{"type": "local_shell"}]}, 400, '"local_shell" is not supported'),
    (RESPONSES, {"tools": [{"name": "f", "allowed_callers": ["programmatic"]}]}, 400, 'must have "direct"'),
    (RESPONSES, {"reasoning": {"context": "all_turns"}}, 400, 'only "auto" or "current_turn"'),
    (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, 400, "input[0].call_id is missing"),
    (RESPONSES, {"prompt_logprobs": 1}, 400, "use /v1/completions"),
    (CHAT, {"prompt_logprobs": 1, "stream": True}, 400, "prompt_logprobs cannot go with stream"),
    (CHAT, {"messages": [MESSAGES[0] | {"colour": 1}]}, 400, "messages[0].colour is not supported"),
    (CHAT, {"messages": [{"role": "assistant", "content": "a", "channel": "analysis"}]}, 400, "the field reasoning"),
    ("/v1/embeddings", b"{}", 404, "Not Found"),
]


def test_bad_requests_are_named_and_disturb_nobody(server, narrow):
    want, done = greedy_of(narrow.oracle, PROMPT, 20), threading.Event()

    def bystander():
        results = []
        while not (done.is_set() and results):
            results.append(server.send(TEXT, {"prompt": PROMPT, "temperature": 0, "max_tokens": 20} | IDS)[1])
        return results

    async def send_all():
        async with aiohttp.ClientSession(server.url) as session:
            for path, change, status, message in BAD:
                data = change if isinstance(change, bytes) else json.dumps(GOOD[path] | change)
                async with session.post(path, data=data) as response:
                    error = (await response.json())["error"]
                assert response.status == status and message in error["message"], (message, error)
                assert set(error) == {"message", "type", "param", "code"}

    with ThreadPoolExecutor() as pool:
        others = pool.submit(bystander)
        try:
            asyncio.run(send_all())
            assert server.send(TEXT, gzip.compress(b" " * (20 << 20)), **{"Content-Encoding": "gzip"})[0] == 413
        finally:
            done.set()
        assert all(result["choices"][0]["token_ids"] == want for result in others.result())


NAMES = (
    "model prompt messages input instructions role content type text tools function name arguments parameters id n "
    "echo tool_calls tool_call_id call_id output stream stream_options stop seed top_k top_p temperature logprobs "
    "include top_logprobs reasoning effort stop_token_ids presence_penalty user assistant tool function_call message "
    "system thinking tool_use tool_result input_schema namespace item_reference summary phase tool_choice format"
)
names = st.sampled_from(NAMES.split())
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.integers(2**31) | st.floats() | names | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    max_leaves=8,
)


def test_no_body_gives_a_server_error(server):
    good = GOOD | {"/v1/messages": GOOD[CHAT]}

    @settings(max_examples=400)
    @given(st.sampled_from(list(good)), st.dictionaries(names, values, max_size=2))
    def check(path, changes):
        status, body = server.send(path, good[path] | changes)
        assert status in (200, 400, 404) and '"error": {' not in body

    check()


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    labels = {"client_metadata": {"a": 1}, "provider_specific_fields": {}, "user": "u", "prompt_cache_key": "k"}
    neutral = {"use_beam_search": False, "bad_words": [], "priority": 0, "truncation": "disabled", "min_p": 0}
    for path, body in GOOD.items():
        assert server.send(path, body | labels | neutral)[0] == 200

    labelled = [MESSAGES[0] | {"provider_specific_fields": {"refusal": None}}]
    assert server.send(CHAT, GOOD[CHAT] | {"messages": labelled})[0] == 200
