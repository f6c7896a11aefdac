"""Harmony, GPT-OSS's chat format. A conversation is a run of messages, each of this form:

    <|start|>ROLE[ to=RECIPIENT]<|channel|>CHANNEL[ <|constrain|>TYPE]<|message|>TEXT<|end|>

The model reasons on the channel `analysis`, calls tools on `commentary`, and answers on `final`.
"""

from jax_moe.text.harmony.format import HarmonyFormat
from jax_moe.text.harmony.reply import HarmonyReply
from jax_moe.text.harmony.tokens import STOP_IDS, speaks_harmony

__all__ = ["STOP_IDS", "HarmonyFormat", "HarmonyReply", "speaks_harmony"]
