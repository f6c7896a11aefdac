"""Seeded EAGLE-3 heads, and what three trainers make of them. Those packages are no dependencies of ours.

Each case has a file of fixtures: the config and the tensors' shapes that its trainer saved, and its logits. Weights
and inputs come from their names, through NumPy's legacy generator, whose numbers never change.

Where the trainer is installed, `python -m tests.support.draft_heads` writes the file of each new case.
"""

import contextlib
import json
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import write_gpt_oss

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = {"speculators": "0.9.0", "specforge": "0.2.0", "modelopt": "0.49.0"}
PROMPT = 14  # With pages of 8, the drafts cross a page's edge.

_VOCAB = 261  # These three are those of the `tiny` model.
_HIDDEN = 128
_LAYERS = 4
_TAPS = [1, 3, 2]
_YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 4096}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LAYER = {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


class Case(NamedTuple):
    draft_vocab: int
    head: dict
    layer: dict
    drafts: int = 4
    trainer: str = "speculators"


CASES = {
    "one-norm-and-yarn": Case(200, {"norm_before_fc": True, "norm_before_residual": True}, {"rope_parameters": _YARN}),
    "a-norm-for-each-tap": Case(200, {"fc_norm": True, "norm_output": True}, {}),
    "whole-vocabulary": Case(_VOCAB, {}, {}),
    # Only the first draft: in the package's training pass, the window does not move on with the later ones.
    "window": Case(200, {}, {"sliding_window": 6, "layer_types": ["sliding_attention"]}, drafts=1),
    "flat": Case(200, {"eagle_aux_hidden_state_layer_ids": [1, 0, 2]}, {}, trainer="specforge"),
    "llama3-and-a-last-tap": Case(
        _VOCAB, {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, {"rope_scaling": _LLAMA3}, trainer="modelopt"
    ),
}


class Record(NamedTuple):
    config: dict
    shapes: dict[str, list[int]]
    logits: np.ndarray  # [drafts, draft vocabulary], after the prompt.


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def inputs(case):
    """Return the model's states around its blocks, [layers + 1, time, hidden], and the token after each position."""
    length = PROMPT + CASES[case].drafts - 1
    residuals = _random("states").normal(size=(_LAYERS + 1, length, _HIDDEN)).astype(np.float32)
    return residuals, _random("tokens").randint(_VOCAB, size=length).astype(np.int32)


def drafted_ids(case):
    """Return the model's id for each of the head's outputs."""
    return np.sort(_random("vocabulary").permutation(_VOCAB)[: CASES[case].draft_vocab])


def _tensor(case, name, shape):
    ids = drafted_ids(case)
    if name == "d2t":
        return ids - np.arange(len(ids))
    if name == "t2d":
        return np.isin(np.arange(_VOCAB), ids)
    mean, deviation = (1, 0.2) if len(shape) == 1 else (0, shape[1] ** -0.5)
    return _random(name).normal(mean, deviation, shape).astype(np.float32)


def embedding(case):
    """Return the head's, or the model's if the head has none."""
    return _tensor(case, "embed_tokens.weight", (_VOCAB, _HIDDEN))


def _path(case):
    trainer = CASES[case].trainer
    return FIXTURES / f"{trainer}-{VERSIONS[trainer]}" / f"{case}.safetensors"


def read_record(case):
    with safe_open(_path(case), "numpy") as file:
        return Record(**json.loads(file.metadata()["head"]), logits=file.get_tensor("logits"))


def write_head(case, record, folder):
    """Write the folder that the package saved."""
    (folder / "config.json").write_text(json.dumps(record.config))
    save_file({name: _tensor(case, name, shape) for name, shape in record.shapes.items()}, folder / "model.safetensors")


@torch.no_grad()
def run_trainer(case, target, folder):
    """Build the head for the model in `target`, save it to `folder`, and run it."""
    run = {"speculators": _run_speculators, "specforge": _run_specforge, "modelopt": _run_modelopt}[CASES[case].trainer]
    logits = run(case, target, folder, *(torch.tensor(each) for each in inputs(case)))
    shapes = {name: list(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    return Record(json.loads((folder / "config.json").read_text()), shapes, np.stack(logits))


def _seed(case, module):
    for name, tensor in module.state_dict().items():
        tensor.copy_(torch.tensor(_tensor(case, name, tensor.shape)))


def _draft_without_a_cache(case, states, layer):
    """`layer` returns the next states and the logits of every position."""
    for _ in range(CASES[case].drafts):
        new_states, logits = layer(states, states.shape[1])
        states = torch.cat([states, new_states[:, -1:]], dim=1)
        yield logits[0, -1].numpy()


def _run_specforge(case, target, folder, residuals, following):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    draft_vocab, settings, *_ = CASES[case]
    sizes = {"vocab_size": _VOCAB, "hidden_size": _HIDDEN, "draft_vocab_size": draft_vocab, "num_hidden_layers": 1}
    head = LlamaForCausalLMEagle3(transformers.LlamaConfig(**sizes, **_LAYER, eagle_config=settings)).eval()
    _seed(case, head)
    head.save_pretrained(folder)

    def layer(states, length):
        embedded = head.embed_input_ids(following[None, :length])
        new_states = head.backbone(embedded, states, None, None, torch.arange(length)[None], use_cache=False)
        return new_states, head.compute_logits(new_states)

    # It gets its taps from SGLang, which takes these for the layers whose outputs are read.
    taps = torch.cat([residuals[layer + 1, :PROMPT] for layer in settings["eagle_aux_hidden_state_layer_ids"]], dim=-1)
    return list(_draft_without_a_cache(case, head.project_hidden_states(taps[None]), layer))


def _run_modelopt(case, target, folder, residuals, following):
    """Its own hooks collect the taps. The head uses the model's embedding and, in the file, a copy of its head."""
    from modelopt.torch import speculative

    _, settings, layer_settings, *_ = CASES[case]
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).eval()
    model.lm_head.weight.copy_(torch.tensor(_tensor(case, "lm_head.weight", (_VOCAB, _HIDDEN))))
    model.model.embed_tokens.weight.copy_(torch.tensor(embedding(case)))
    for block, output in zip(model.model.layers, residuals[1:, None, :PROMPT], strict=True):
        block.register_forward_hook(lambda *_, output=output: output)

    architecture = _LAYER | settings | layer_settings | {"use_aux_hidden_state": True, "use_last_layernorm": True}
    architecture |= {"rope_theta": _LLAMA3["rope_theta"], "torch_dtype": "float32"}
    options = {"eagle_export_rope_scaling": {}, "eagle_use_torch_compile": False}
    speculative.convert(model, [("eagle", options | {"eagle_architecture_config": architecture})])
    head = model.eagle_module
    _seed(case, head)
    head._maybe_init_rope()
    model.get_exporter().export(folder)

    def layer(states, length):
        normed, new_states, _ = head(states, model.model.embed_tokens(following[None, :length]), None)
        return new_states, model.lm_head(normed)

    model.model(following[None, :PROMPT])
    return list(_draft_without_a_cache(case, head.fc(model.pop_and_gather_aux_hiddens()), layer))


def _run_speculators(case, target, folder, residuals, following):
    from speculators.models.eagle3 import Eagle3DraftModel

    draft_vocab, settings, layer, drafts, _ = CASES[case]
    sizes = {"vocab_size": _VOCAB, "hidden_size": _HIDDEN, "max_position_embeddings": 131072}
    with contextlib.chdir(target.parent):  # The config names the model, and should hold no absolute path.
        head = Eagle3DraftModel.from_training_args(
            transformers.LlamaConfig(**sizes, **_LAYER, num_hidden_layers=1, **layer),
            **{name: torch.tensor(_tensor(case, name, None)) for name in ("t2d", "d2t")},
            draft_vocab_size=draft_vocab,
            verifier_name_or_path=target.name,
            target_layer_ids=_TAPS,
            ttt_steps=drafts,
            draft_attn_impl="eager",
            **{"norm_before_residual": False} | settings,
        ).eval()
    for name, parameter in head.named_parameters():
        parameter.copy_(torch.tensor(_tensor(case, name, parameter.shape)))
    head.save_pretrained(folder)

    logits = []
    head.lm_head.register_forward_hook(lambda module, args, output: logits.append(output[0, PROMPT - 1].numpy()))
    taps = torch.cat([residuals[tap] for tap in _TAPS], dim=-1)
    head(taps[None], following[None].long(), document_ids=torch.zeros_like(following[None]), ttt_steps=drafts)
    return logits


def _write_new_cases():
    with tempfile.TemporaryDirectory() as scratch:
        target = write_gpt_oss(Path(scratch)).dense
        for case in CASES:
            if not (path := _path(case)).exists():
                config, shapes, logits = run_trainer(case, target, Path(scratch, case))
                path.parent.mkdir(exist_ok=True)
                save_file({"logits": logits}, path, {"head": json.dumps({"config": config, "shapes": shapes})})


if __name__ == "__main__":
    _write_new_cases()
