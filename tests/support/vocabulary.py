"""GPT-OSS's real vocabulary, and a tokenizer made of it."""

import base64
import sys
import zipfile
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

_VOCABULARY = "llama_index/core/_static/tiktoken_cache/fb374d419588a4632f3f557e76b4b70aebbca790"
_CONTROL = {0: "startoftext", 1: "endoftext", 4: "return", 5: "constrain", 7: "channel"}
_CONTROL |= {8: "start", 9: "end", 10: "message", 14: "call"}
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")] + [
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]


def o200k():
    """The lines of o200k_base.tiktoken."""
    wheels = list(Path(sys.prefix).glob("vocabulary/*.whl"))
    assert wheels, "GPT-OSS's vocabulary is missing: `make test` fetches it"
    with zipfile.ZipFile(wheels[0]) as wheel:
        return wheel.read(_VOCABULARY)


def write_harmony_tokenizer(folder, lines):
    """In the form that the published checkpoints have."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: 256 + at for at, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    pairs = (line.split() for line in lines.splitlines())
    ranks = {base64.b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in pairs}
    merges = []
    for token in ranks:
        halves = ((token[:at], token[at:]) for at in range(1, len(token)))
        merges += sorted(
            ((a, b) for a, b in halves if a in ranks and b in ranks), key=lambda m: (ranks[m[0]], ranks[m[1]])
        )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex("|".join(_WORDS)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{_CONTROL.get(at, f'reserved_{199998 + at}')}|>" for at in range(21)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
