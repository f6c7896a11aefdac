"""From a file's pairs of A and B to one adapter for each matrix."""

import math
import re

import numpy as np

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats.peft import expert_layout
from jax_moe.checkpoint.formats.peft.contents import peft_columns, site_sizes, target_of
from jax_moe.checkpoint.formats.peft.names import Pair
from jax_moe.checkpoint.formats.tensors import TensorReader
from jax_moe.config import ModelConfig
from jax_moe.model import lora
from jax_moe.model.lora import HostAdapter, Site


def read_tensor(tensors: TensorReader, name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = tensors.read_floats(name, shape)
    if not np.isfinite(values).all():
        raise ValueError(f"{tensors.stored[name].path}: tensor {name} has values that are not finite")
    return values


class PairReader:
    def __init__(self, config: ModelConfig, settings: ConfigFile, tensors: TensorReader) -> None:
        self._config = config
        self._settings = settings
        self._tensors = tensors

    def adapters(self, pairs: dict[Site, list[Pair]]) -> dict[Site, HostAdapter]:
        stacked = {site: own[0] for site, own in pairs.items() if own[0].is_stacked}
        a_widths = {site: self._tensors.stored[pair.names[0]].shape[-1] for site, pair in stacked.items()}
        swapped = bool(stacked) and expert_layout.are_swapped(self._settings, self._config, a_widths)

        adapters = {}
        for site, own in pairs.items():
            if site in stacked:
                adapters[site] = self._stacked(site, stacked[site], swapped)
            else:
                adapters[site] = self._joined(site, own) if site.per_expert else self._single(site, own[0])
        return adapters

    def _single(self, site: Site, pair: Pair) -> HostAdapter:
        """Read one pair as it is. If it is for all the experts, A or B may be one matrix that they share."""
        # A module's matrix can be adapted as a parameter too, and patterns then match the parameter's name.
        parameter = f"{pair.module}.weight"
        listed = tuple(f".{name}" for name in self._settings.get("target_parameters", kind=list, default=[]))
        rank, alpha = self._rank_and_alpha(parameter if f".{parameter}".endswith(listed) else pair.module)

        inputs, outputs = site_sizes(self._config, site)
        shapes = ((rank, inputs), (outputs if pair.half is None else outputs // 2, rank))
        matrices = []
        for name, shape in zip(pair.names, shapes, strict=True):
            leading: tuple[int, ...] = ()
            if site.per_expert and pair.expert is None:
                is_shared = self._tensors.stored[name].shape[:1] == (1,)
                leading = (1 if is_shared else self._config.num_experts,)
            matrices.append(self._read(name, (*leading, *shape)).mT)
        return HostAdapter(matrices[0], matrices[1], alpha)

    def _joined(self, site: Site, pairs: list[Pair]) -> HostAdapter:
        """Lay each expert's pairs side by side along the rank. What a pair does not adapt stays zero in its B."""
        parts = [self._single(site, pair) for pair in pairs]
        experts = [slice(None) if pair.expert is None else slice(pair.expert, pair.expert + 1) for pair in pairs]
        ends = np.zeros(self._config.num_experts, int)
        ranks = []
        for part, own in zip(parts, experts, strict=True):
            first = int(ends[own].max())
            ends[own] = end = first + part.a.shape[-1]
            ranks.append(slice(first, end))

        rank = int(ends.max())
        if rank > lora.MAX_RANK:
            self._settings.refuse(
                f"the adapters of an expert's gate and up load as one of rank {rank}, but the most is {lora.MAX_RANK}"
            )

        a, b = (np.zeros(shape, np.float32) for shape in site.shapes(self._config, rank))
        columns = peft_columns(self._config, site, b.shape[-1])
        scale = parts[0].alpha / parts[0].a.shape[-1]
        for pair, part, own, own_ranks in zip(pairs, parts, experts, ranks, strict=True):
            own_b = part.b * (part.alpha / part.a.shape[-1] / scale)
            a[own, :, own_ranks] = part.a
            if pair.half is None:
                b[own, own_ranks] = own_b[..., columns]
            else:
                b[own, own_ranks, pair.half :: 2] = own_b
        return HostAdapter(a, b, scale * rank)

    def _stacked(self, site: Site, pair: Pair, swapped: bool) -> HostAdapter:
        """Read PEFT's pair for all the experts, whose arrangement `expert_layout` describes."""
        rank, alpha = self._rank_and_alpha(target_of(self._config, site))
        experts = self._config.num_experts
        inputs, outputs = site_sizes(self._config, site)
        a_width, b_width = (outputs, inputs) if swapped else (inputs, outputs)

        a_name, b_name = pair.names
        stored_b = self._tensors.stored[b_name]
        grouped = expert_layout.is_grouped(self._settings, site, stored_b, rank)
        a = self._read(a_name, (experts * rank, a_width))
        b = self._read(b_name, (b_width, experts, rank) if len(stored_b.shape) == 3 else (b_width, experts * rank))

        # Both become [experts, rank, width].
        a = a.reshape(experts, rank, a_width)
        b = b.reshape(b_width, experts, rank).transpose(1, 2, 0) if grouped else b.reshape(b_width, rank, experts).T
        if swapped:
            a, b = b, a
        return HostAdapter(a.mT, b[..., peft_columns(self._config, site, outputs)], alpha)

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return read_tensor(self._tensors, name, shape).astype(np.float32)

    def _rank_and_alpha(self, target: str) -> tuple[int, float]:
        rank = self._overridden("rank_pattern", target, "r").count("r", most=lora.MAX_RANK)
        alpha = self._overridden("alpha_pattern", target, "lora_alpha").number("lora_alpha")
        if self._settings.get("use_rslora", kind=bool, default=False):
            alpha *= math.sqrt(rank)
        return rank, alpha

    def _overridden(self, patterns: str, target: str, setting: str) -> ConfigFile:
        """Return the settings that hold for one matrix. The first pattern that matches its name's end decides."""
        for pattern, value in self._settings.section(patterns).values.items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", target):
                    return ConfigFile(self._settings.path, {setting: value})
            except re.error as error:
                self._settings.refuse(f"{pattern!r:.80} in {patterns} is not a regular expression: {error}")
        return self._settings
