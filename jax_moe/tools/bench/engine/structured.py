"""The schema of the structured case, and a vocabulary for a checkpoint that has none."""

import itertools
import math
import random
import string
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.tokenizer import Tokenizer

_FIELDS = {
    "name": {"type": "string"},
    "kind": {"enum": ["person", "place", "event"]},
    "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
    "is_famous": {"type": "boolean"},
    "summary": {"type": "string"},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
# So many records that every token of the case is under the schema.
RECORDS = StructuredOutputsParams(json={"type": "array", "items": _RECORD, "minItems": 1000})

_CYRILLIC = "".join(map(chr, range(0x430, 0x450)))
_SIGNS = string.punctuation + "\n\n\n  "


def closing_bias(tokenizer: Tokenizer, vocab_size: int) -> dict[int, float]:
    """Return a `logit_bias` that ends a string after about ten tokens. A seeded model would never end one."""
    (quote,) = tokenizer.encode('"', whole_prompt=False)
    return {quote: math.log(vocab_size) - 1}


def seeded_tokenizer(vocab_size: int, stop_ids: frozenset[int]) -> Tokenizer:
    """Make up a vocabulary like GPT-OSS's, since a mask's cost depends on the number and the kinds of tokens."""
    as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = dict.fromkeys(sorted(ByteLevel.alphabet()))
    texts = _texts()
    while len(vocabulary) < vocab_size - len(stop_ids):
        ((spelling, _),) = as_bytes.pre_tokenize_str(next(texts))
        vocabulary[spelling] = None

    spellings = list(vocabulary)
    stops = {token: f"<|stop {token}|>" for token in sorted(stop_ids)}
    for token, spelling in stops.items():
        spellings.insert(token, spelling)

    ids = {spelling: token for token, spelling in enumerate(spellings)}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[], ignore_merges=True))
    library.pre_tokenizer = ByteLevel(add_prefix_space=False)
    library.decoder = tokenizers.decoders.ByteLevel()
    library.add_special_tokens(list(stops.values()))
    return Tokenizer(stop_ids, "seeded", Path("seeded"), {"tokenizer.json": library.to_str()})


def _texts() -> Iterator[str]:
    generator = random.Random(0)
    for number in itertools.count():
        if number % 200 == 0:
            yield str(number // 200)
        elif number % 25 == 0:
            yield "".join(generator.choices(_SIGNS, k=generator.randint(2, 5)))
        else:
            letters = _CYRILLIC if number % 3 == 0 else string.ascii_lowercase
            yield generator.choice(["", " "]) + "".join(generator.choices(letters, k=generator.randint(2, 9)))
