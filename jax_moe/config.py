"""A model's architecture, as plain data."""

from dataclasses import dataclass


class InconsistentConfigError(ValueError):
    """A config's sizes do not fit together, though each is plausible."""


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """How RoPE is stretched to a longer context than the model was first trained on."""

    factor: float
    original_length: int
    beta_fast: float = 32.0  # A dimension that turns more often than this over `original_length` is left as it is.
    beta_slow: float = 1.0  # One that turns less often than this is stretched by the whole factor.
    truncate: bool = False  # Whether the ramp's ends are rounded to whole dimensions.
    attention_factor: float | None = None  # None derives it from `factor`.


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling(Yarn):
    """Llama 3's way to stretch RoPE, which blends between the betas by a dimension's turns and not by its index."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str  # The family, as `transformers` names it. It says how to save the model, not how to run it.
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_experts: int
    top_k: int
    windows: tuple[int | None, ...]  # One for each layer: how many keys a query sees, or None for all.
    context_length: int
    rope_theta: float
    yarn: Yarn | None
    norm_eps: float = 1e-5
    swiglu_alpha: float = 1.702
    swiglu_limit: float | None = 7.0

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise InconsistentConfigError(
                f"{self.num_heads} query heads do not divide among {self.num_kv_heads} key/value heads"
            )
        if self.top_k > self.num_experts:
            raise InconsistentConfigError(f"a token cannot choose {self.top_k} of {self.num_experts} experts")
        if self.head_dim % 2:
            raise InconsistentConfigError(f"RoPE needs an even head size, not {self.head_dim}")

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def widest_window(self) -> int | None:
        """Return the widest of the sliding windows, or None if no layer has one."""
        return max(filter(None, self.windows), default=None)

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """Return the widths of a token's queries, keys and values."""
        query_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        return query_size, kv_size, kv_size
