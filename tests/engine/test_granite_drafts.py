"""N-gram drafts for a trained model that edits a function."""

import time

import pytest

import jax_moe
from jax_moe import LLM, SamplingParams
from tests.support.drafts import ngram

pytestmark = pytest.mark.granite
RUNS = 4
TASK = '''```python
def settle(orders, refunds, tax_rate=0.2):
    """Return what a customer owes, in cents."""
    total = 0
    for order in orders:
        if order.status == "cancelled":
            continue
        for item in order.items:
            total += item.price * item.quantity
        if order.express and not order.customer.is_member:
            total += SHIPPING_FEES[order.country]
    for refund in refunds:
        if refund.approved_at is not None:
            total -= refund.amount
    if total < 0:
        raise ValueError(f"the refunds exceed the orders by {-total} cents")
    return round(total * (1 + tax_rate))
```

Rewrite this function so that the variable `total` is called `balance` everywhere. Reply only with the code.'''


def test_an_edit_takes_far_fewer_steps_for_the_same_tokens():
    """The times are only shown. The two engines take turns, after a first run that compiles and caches the prompt."""
    model = jax_moe.load("ibm-granite/granite-3.1-1b-a400m-instruct", dtype="float32")
    sizes = {"max_num_seqs": 1, "max_model_len": 1024}
    plain = LLM(model, **sizes)
    drafting = LLM(model, **sizes, speculative_config=ngram(7, prompt_lookup_min=2, prompt_lookup_max=4))

    replies = []
    for _ in range(RUNS):
        for name, llm in {"plain": plain, "drafting": drafting}.items():
            start = time.perf_counter()
            (result,) = llm.chat([{"role": "user", "content": TASK}], SamplingParams(temperature=0, max_tokens=300))
            replies.append(result.outputs[0])
            print(f"{name}: {len(replies[-1].token_ids)} tokens in {time.perf_counter() - start:.1f} s")

    status = drafting._engine.status
    print(f"accepted {status.accepted_tokens} of {status.draft_tokens}; length {status.acceptance_length:.2f}")
    assert "balance -= refund.amount" in replies[0].text and "total" not in replies[0].text
    assert all(reply.token_ids == replies[0].token_ids for reply in replies)
    assert status.accepted_tokens > RUNS * len(replies[0].token_ids) / 2
