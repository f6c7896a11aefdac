"""How a file arranges the adapters of a stack of experts. Writers disagree in two ways that shapes may not show.

A is [experts * rank, width], with a run of rows for each expert, and B is [width, experts * rank].

- PEFT gives an expert every E-th column of B. Unsloth long gave it a run of columns.
- A spans the matrix's inputs and B its outputs, unless they are swapped. That depends on the releases of both PEFT and
  `transformers`, and the file records only PEFT's.
"""

import re
from collections.abc import Mapping

from jax_moe.checkpoint.architectures import ARCHITECTURES
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats.peft.contents import PARAMETER_NAMES, site_sizes
from jax_moe.checkpoint.formats.tensors import StoredTensor
from jax_moe.config import ModelConfig
from jax_moe.model.lora import Site

_B_LAYOUT = "lora_B_layout"
_RANK_MAJOR = "rank_major"
_GROUPED = "grouped_by_expert"
_UNSLOTH_DETAIL = "unsloth_fused_expert_lora"
_A_SPANS = "lora_A_spans"  # Our own setting, for a file that cannot tell.
_RELEASE = re.compile(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})")


def is_grouped(settings: ConfigFile, site: Site, b: StoredTensor, rank: int) -> bool:
    """Return whether each expert has a run of B's columns."""
    layout = _declared_layout(settings, PARAMETER_NAMES[site.matrix])
    if layout not in (None, _RANK_MAJOR, _GROUPED):
        settings.refuse(f"{_B_LAYOUT} {layout!r:.80} is not supported, only {_RANK_MAJOR} and {_GROUPED}")
    if len(b.shape) == 3:  # Unsloth now stores such a B as [width, experts, rank].
        if layout == _RANK_MAJOR:
            settings.refuse(f"{_B_LAYOUT} is {_RANK_MAJOR}, but B has the three axes of {_GROUPED}")
        return True

    if layout is None and rank > 1 and _may_be_from_unsloth(settings):
        settings.refuse(
            f"Unsloth may have trained these adapters of the experts, and the file does not say how B is arranged. Add "
            f'"{_B_LAYOUT}": "{_GROUPED}" if unsloth_zoo before 2026.9.6 did, and otherwise "{_RANK_MAJOR}"'
        )
    return layout == _GROUPED


def _declared_layout(settings: ConfigFile, matrix: str) -> str | None:
    """Return B's layout, if Unsloth recorded it: for this matrix or for all, at the top or in `auto_mapping`."""
    for section in (settings, settings.section("auto_mapping")):
        detail = section.section(_UNSLOTH_DETAIL)
        if (a_layout := detail.get("lora_A_layout", kind=str, default=_GROUPED)) != _GROUPED:
            settings.refuse(f"lora_A_layout {a_layout!r:.80} is not supported, only {_GROUPED}")

        for record in (detail.section("parameters").section(matrix), section, detail):
            if record.has(_B_LAYOUT):
                return record.get(_B_LAYOUT, kind=str)
    return None


def _may_be_from_unsloth(settings: ConfigFile) -> bool:
    is_from_peft = settings.has("inference_mode")  # PEFT always writes this, and `save_adapter` never has.
    base = settings.get("base_model_name_or_path", kind=str, default="")
    return settings.section("auto_mapping").has("unsloth_fixed") or (is_from_peft and base.startswith("unsloth/"))


def are_swapped(settings: ConfigFile, config: ModelConfig, a_widths: Mapping[Site, int]) -> bool:
    """Return whether A spans the outputs, given the width of each A of the experts. A file has one orientation."""
    for site, width in a_widths.items():
        inputs, outputs = site_sizes(config, site)
        if inputs != outputs:
            return width == outputs

    if settings.has(_A_SPANS):
        spans = settings.get(_A_SPANS, kind=str)
        if spans not in ("inputs", "outputs"):
            settings.refuse(f"{_A_SPANS} must be 'inputs' or 'outputs', not {spans!r:.80}")
        return spans == "outputs"
    return _swapped_by_release(settings, ARCHITECTURES[config.model_type].stores_experts_inputs_first)


def _swapped_by_release(settings: ConfigFile, stores_inputs_first: bool) -> bool:
    if not settings.has("peft_version"):  # From `save_adapter`, or from PEFT before 0.18.
        return False

    version = settings.get("peft_version", kind=str)
    if match := _RELEASE.match(version):
        release = tuple(map(int, match.groups()))
        if release <= (0, 18, 1):  # A spans whichever axis is stored first.
            return not stores_inputs_first
        if not stores_inputs_first and (release > (0, 19, 1) or version == "0.19.1"):
            return False

    settings.refuse(
        f"every adapted matrix of the experts is square, so the file cannot tell whether PEFT {version:.80} swapped A "
        f'and B. Add "{_A_SPANS}": "outputs" if it was trained with transformers 4 and PEFT 0.19.1 or later, or with '
        f'transformers 5 and PEFT 0.19.0, and otherwise "inputs"'
    )
