"""Reading PEFT's folder. Every setting and every tensor in it is obeyed, or refused by name."""

from pathlib import Path

from jax_moe.checkpoint.config_file import ADAPTER_CONFIG, ConfigFile
from jax_moe.checkpoint.formats.peft.contents import BASE_HEAD, MULTIPLIERS, PREFIX, WEIGHTS, AdapterWeights
from jax_moe.checkpoint.formats.peft.names import stored_pairs
from jax_moe.checkpoint.formats.peft.pairs import PairReader, read_tensor
from jax_moe.checkpoint.formats.shards import Safetensors
from jax_moe.checkpoint.parameters import Parameter, is_loaded_head, savable_parameters
from jax_moe.checkpoint.storage.source import Source
from jax_moe.config import ModelConfig
from jax_moe.model import lora
from jax_moe.model.lora import HostAdapter, Site
from jax_moe.model.lora.low_rank import Base
from jax_moe.textfile import parse_object

# Each of these makes an adapter compute something else than a product added to its matrix.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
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
    """An adapter's folder. The settings are checked at once, and the weights are fetched only when they are read."""

    def __init__(self, source: Source) -> None:
        self.folder = source.folder
        self.settings = ConfigFile.read(self.folder / ADAPTER_CONFIG)
        self._source = source
        self._check_settings()

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the checkpoint that was adapted."""
        name = self.settings.get("base_model_name_or_path", kind=str, default="")
        if not name:
            self.settings.refuse("it names no base model: use load(base, adapter=...)")
        return name, self.settings.get("revision", kind=str, default="") or None

    def version(self) -> str:
        """Return a string that differs between adapters, and changes when this one's files are written again."""
        path = self._weights_file()
        status = path.stat()
        return repr((str(path.resolve()), status.st_size, status.st_ctime_ns, self.settings.values))

    def read(self, config: ModelConfig, base: Base) -> dict[Site, HostAdapter]:
        """Read an adapter that shares its base with others, and so cannot replace any of the base's weights."""
        tensors = Safetensors(self.folder, [self._weights_file()])
        if whole := self._whole_parameters(config, tensors):
            raise ValueError(
                f"the adapter {self._source.name} replaces {whole[0].name} (modules_to_save), so a request cannot "
                "choose it: load it as the model"
            )
        weights = self.weights(config, base)
        if weights.base_head is not None and not is_loaded_head(config, base, weights.base_head):
            raise ValueError(
                f"the adapter {self._source.name} holds a head that differs from that of {base.name}, so a request "
                "cannot choose it: load it as the model"
            )
        return weights.low_rank

    def weights(self, config: ModelConfig, base: Base) -> AdapterWeights:
        tensors = Safetensors(self.folder, [self._weights_file()])
        pairs = stored_pairs(config, tensors)
        whole = self._whole_parameters(config, tensors)
        self._check_multipliers(tensors, base)

        known = {name for own in pairs.values() for pair in own for name in pair.names}
        known |= {PREFIX + each.name for each in whole}
        has_base_head = lora.HEAD in pairs and BASE_HEAD in tensors.stored
        others = tensors.stored.keys() - known - ({BASE_HEAD} if has_base_head else set())
        if others or not pairs:
            found = f"it has {min(others)}" if others else "it has no low-rank adapter"
            raise ValueError(
                f"{self.folder / WEIGHTS}: {found}, but only adapters on this model's attention, experts, router "
                "and head are supported, and whole weights other than the sinks and the experts"
            )

        return AdapterWeights(
            PairReader(config, self.settings, tensors).adapters(pairs),
            {each: read_tensor(tensors, PREFIX + each.name, each.shape) for each in whole},
            read_tensor(tensors, BASE_HEAD, (config.vocab_size, config.hidden_size)) if has_base_head else None,
        )

    def _check_multipliers(self, tensors: Safetensors, base: Base) -> None:
        """Refuse a base with other multipliers, such as a copy of Granite into whose weights `save` folded them."""
        if MULTIPLIERS in tensors.metadata:
            fits = parse_object(tensors.metadata[MULTIPLIERS], self.folder / WEIGHTS) == base.factors
        else:  # PEFT, which always writes this setting, cannot have opened our own format.
            fits = not (base.is_saved_with_factors and self.settings.has("inference_mode"))
        if not fits:
            self.settings.refuse(
                f"it was trained on a base with other multipliers than those of {base.name}: "
                "load it on that base, and save the model from there"
            )

    def _whole_parameters(self, config: ModelConfig, tensors: Safetensors) -> list[Parameter]:
        """Return the parameters that are stored whole. PEFT loads them even if `modules_to_save` lacks them."""
        listed = tuple(f".{module}" for module in self.settings.get("modules_to_save", kind=list, default=[]))
        stored = []
        for parameter in savable_parameters(config):
            if PREFIX + parameter.name in tensors.stored:
                stored.append(parameter)
            elif parameter.name.endswith("weight") and f".{parameter.module}".endswith(listed):
                self.settings.refuse(f"modules_to_save lists {parameter.module}, but {WEIGHTS} lacks its weight")
        return stored

    def _weights_file(self) -> Path:
        self._source.fetch_weights(is_orbax=False)
        if not (self.folder / WEIGHTS).is_file():
            raise FileNotFoundError(f"{self.folder / WEIGHTS} is missing; pickled weights are never read")
        return self.folder / WEIGHTS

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
