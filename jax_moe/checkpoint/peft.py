"""PEFT's folder for a LoRA adapter: its settings, the names of its tensors, and the order of their values."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from jax_moe.checkpoint.architectures import ARCHITECTURES
from jax_moe.checkpoint.config_file import ADAPTER_CONFIG, ConfigFile
from jax_moe.checkpoint.shards import Safetensors
from jax_moe.checkpoint.source import Source
from jax_moe.config import ModelConfig
from jax_moe.model import lora
from jax_moe.model.lora import HostAdapter, Site
from jax_moe.model.low_rank import Base
from jax_moe.textfile import JsonObject

WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_THEIR_NAMES = {
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "out": "o_proj",
    "gate_up": "gate_up_proj",
    "down": "down_proj",
}
# Each of these makes an adapter compute something else than a product added to its matrix.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "megatron_config",
    "monteclora_config",
    "velora_config",
)
# The other ways to initialise, such as PiSSA and LoftQ, change the base's weights too.
_INITIALISERS = (None, True, False, "gaussian", "eva", "orthogonal")


class StoredAdapter:
    """Its settings are checked at once. Its weights are not touched, or downloaded, until they are asked for."""

    def __init__(self, source: Source) -> None:
        self.folder = source.folder
        self.settings = ConfigFile.read(self.folder / ADAPTER_CONFIG)
        self._source = source
        self._check_settings()

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the checkpoint that it adapts."""
        name = self.settings.get("base_model_name_or_path", kind=str, default="")
        if not name:
            self.settings.refuse("it names no base model: use load(base, adapter=...)")
        return name, self.settings.get("revision", kind=str, default="") or None

    def version(self) -> str:
        """Differs between adapters, and whenever this one's files are written again."""
        path = self._weights_file()
        status = path.stat()
        return repr((str(path.resolve()), status.st_size, status.st_ctime_ns, self.settings.values))

    def read(self, config: ModelConfig) -> dict[Site, HostAdapter]:
        tensors = Safetensors(self.folder, [self._weights_file()])

        stems = dict(_stored_stems(config, tensors))
        others = tensors.stored.keys() - {name for stem in stems.values() for name in _tensor_names(stem)}
        if others or not stems:
            found = f"it has {min(others)}" if others else "it is empty"
            supported = "only adapters on this model's attention and experts are supported"
            raise ValueError(f"{self.folder / WEIGHTS}: {found}, but {supported}")
        return {site: self._read_one(config, tensors, site, stem) for site, stem in stems.items()}

    def _weights_file(self) -> Path:
        self._source.fetch_weights(is_orbax=False)
        if not (self.folder / WEIGHTS).is_file():
            raise FileNotFoundError(f"{self.folder / WEIGHTS} is missing; pickled weights are never read")
        return self.folder / WEIGHTS

    def _read_one(self, config: ModelConfig, tensors: Safetensors, site: Site, stem: str) -> HostAdapter:
        target = _target(config, site)
        rank = self._overridden("rank_pattern", target, "r").count("r", most=lora.MAX_RANK)
        alpha = self._overridden("alpha_pattern", target, "lora_alpha").number("lora_alpha")
        if self.settings.get("use_rslora", kind=bool, default=False):
            alpha *= math.sqrt(rank)

        (*_, inputs, _), (*_, outputs) = site.shapes(config, rank)
        width = rank * (config.num_experts if site.per_expert else 1)
        a_name, b_name = _tensor_names(stem)
        tensors.check(a_name, (width, inputs), packed=False)
        tensors.check(b_name, (outputs, width), packed=False)

        a = tensors.to_host(a_name).astype(np.float32)
        b = tensors.to_host(b_name).astype(np.float32)
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise ValueError(f"{self.folder / WEIGHTS}: the adapter of {target} has values that are not finite")
        if not site.per_expert:
            return HostAdapter(a.T, b.T, alpha)

        # An expert has a run of A's rows, but every E-th column of B.
        a = a.reshape(config.num_experts, rank, inputs).mT
        b = b.reshape(outputs, rank, config.num_experts).T
        return HostAdapter(a, b[..., _their_columns(config, site, outputs)], alpha)

    def _overridden(self, patterns: str, target: str, setting: str) -> ConfigFile:
        """The settings as they are for one matrix: the first pattern that matches its name's end decides."""
        for pattern, value in self.settings.section(patterns).values.items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", target):
                    return ConfigFile(self.settings.path, {setting: value})
            except re.error as error:
                self.settings.refuse(f"{pattern!r:.80} in {patterns} is not a regular expression: {error}")
        return self.settings

    def _check_settings(self) -> None:
        settings = self.settings
        if (kind := settings.get("peft_type", kind=str)) != "LORA":
            settings.refuse(f"peft_type {kind!r:.80} is not supported, only LORA")
        if (bias := settings.get("bias", kind=str, default="none")) != "none":
            settings.refuse(f"bias {bias!r:.80} is not supported, only 'none'")
        if (initialiser := settings.values.get("init_lora_weights")) not in _INITIALISERS:
            settings.refuse(f"init_lora_weights {initialiser!r:.80} is not supported, since it changes the base too")

        for name in _UNSUPPORTED:
            if settings.values.get(name):
                settings.refuse(f"{name} is not supported: merge the adapter into its base with PEFT")


def tensors_of(config: ModelConfig, adapters: Mapping[Site, HostAdapter]) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for site, (a, b, _) in adapters.items():
        if site.per_expert:
            b = b[..., np.argsort(_their_columns(config, site, b.shape[-1]))]
            stored = (a.mT.reshape(-1, a.shape[1]), b.T.reshape(b.shape[-1], -1))
        else:
            stored = (a.T, b.T)

        stem = _stem(config, site, is_inner=site.matrix == "gate_up" and Site(site.layer, "down") in adapters)
        tensors |= dict(zip(_tensor_names(stem), map(np.ascontiguousarray, stored), strict=True))
    return tensors


def settings_of(config: ModelConfig, base: Base, adapters: Mapping[Site, HostAdapter]) -> JsonObject:
    ranks = {_target(config, site): adapter.a.shape[-1] for site, adapter in adapters.items()}
    alphas = {_target(config, site): adapter.alpha for site, adapter in adapters.items()}
    first = min(ranks)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": ranks[first],
        "lora_alpha": alphas[first],
        "rank_pattern": {target: rank for target, rank in ranks.items() if rank != ranks[first]},
        "alpha_pattern": {target: alpha for target, alpha in alphas.items() if alpha != alphas[first]},
        "target_modules": _target_list(config, [site for site in adapters if not site.per_expert]),
        "target_parameters": _target_list(config, [site for site in adapters if site.per_expert]) or None,
    }


def _target_list(config: ModelConfig, sites: list[Site]) -> list[str]:
    """Without the layer's number, if every layer is adapted alike."""
    names = [_target(config, site) for site in sites]
    in_layer = {name.split(".", 3)[-1] for name in names}
    return sorted(in_layer if len(names) == len(in_layer) * config.num_layers else names)


def _target(config: ModelConfig, site: Site) -> str:
    """The name, in `transformers`, of the module or the parameter."""
    module = ARCHITECTURES[config.model_type].experts_module if site.per_expert else "self_attn"
    return f"model.layers.{site.layer}.{module}.{_THEIR_NAMES[site.matrix]}"


def _stem(config: ModelConfig, site: Site, is_inner: bool) -> str:
    """PEFT wraps the experts' module once for each adapted matrix, and names an adapter after its depth alone."""
    target = _target(config, site)
    if not site.per_expert:
        return f"{_PREFIX}{target}"
    module, _ = target.rsplit(".", 1)
    return f"{_PREFIX}{module}.base_layer" if is_inner else f"{_PREFIX}{module}"


def _tensor_names(stem: str) -> tuple[str, str]:
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def _stored_stems(config: ModelConfig, tensors: Safetensors) -> Iterator[tuple[Site, str]]:
    """The matrices that the file adapts. Of the experts' two, the widths tell which one a name belongs to."""
    for site in lora.sites(config):
        (*_, inputs, _), (*_, outputs) = site.shapes(config, rank=1)
        for stem in {_stem(config, site, is_inner=True), _stem(config, site, is_inner=False)}:
            a, b = (tensors.stored.get(name) for name in _tensor_names(stem))
            if a and b and (not site.per_expert or (a.shape[-1:], b.shape[:1]) == ((inputs,), (outputs,))):
                yield site, stem


def _their_columns(config: ModelConfig, site: Site, outputs: int) -> np.ndarray:
    """Where `transformers` has each of an expert's outputs. We have the gate and `up` in turn."""
    columns = np.arange(outputs)
    if site.matrix == "gate_up" and ARCHITECTURES[config.model_type].has_gate_before_up:
        return columns.reshape(2, -1).T.reshape(-1)
    return columns
