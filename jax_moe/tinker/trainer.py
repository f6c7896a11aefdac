"""One training client's adapter, with its gradients and its optimizer."""

import functools
import math
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tinker.types import AdamParams

from jax_moe.engine.messages import ServedAdapter
from jax_moe.model import Model, lora
from jax_moe.tinker import packing
from jax_moe.tinker.losses import LOSSES, Settings, Tokens
from jax_moe.tinker.packing import Row
from jax_moe.tinker.sizes import ALPHA, AdapterShape
from jax_moe.tinker.wire.training import Batch
from jax_moe.validation import check_number

Arrays = dict[str, jax.Array]  # By their NNX state paths. JAX flattens these many times faster than a model.
# The adapter's matrices, or their gradients, with those of one shape in one array.
# A GPU's host would take longer over hundreds of arrays than the GPU takes for an update.
Stacks = list[jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Frozen:
    """All of a model but its adapters."""

    weights: Arrays
    names: tuple[str, ...] = field(metadata={"static": True})  # Of the model's leaves, adapters included.
    stacked_names: tuple[tuple[str, ...], ...] = field(metadata={"static": True})  # Of each stack's matrices.
    tree: jax.tree_util.PyTreeDef = field(metadata={"static": True})

    def by_name(self, stacks: Stacks) -> Arrays:
        pairs = zip(self.stacked_names, stacks, strict=True)
        return {name: matrix for names, stack in pairs for name, matrix in zip(names, stack, strict=True)}

    def model_with(self, adapters: Stacks) -> Model:
        arrays = self.weights | self.by_name(adapters)
        return jax.tree.unflatten(self.tree, [arrays[name] for name in self.names])


def _arrays_of(tree: Model | nnx.State) -> Arrays:
    """The last key of a path only leads from a variable to its array."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path[:-1], simple=True, separator="."): array for path, array in leaves}


class Trainer:
    """It takes all the device memory that it keeps when it is made, so that the KV cache can be sized around it."""

    def __init__(self, base: Model, shape: AdapterShape, seed: int) -> None:
        model = nnx.clone(base)  # It shares every array.
        lora.add_lora(model, shape.rank, ALPHA, shape.targets, rngs=nnx.Rngs(seed % 2**32))
        adapters = _arrays_of(nnx.state(model, nnx.LoRAParam))
        shapes = dict.fromkeys(matrix.shape for matrix in adapters.values())
        stacked_names = tuple(tuple(name for name in adapters if adapters[name].shape == each) for each in shapes)
        self._adapters = _stacked([[adapters[name] for name in names] for names in stacked_names])

        arrays = _arrays_of(model)
        weights = {name: array for name, array in arrays.items() if name not in adapters}
        self._frozen = _Frozen(weights, tuple(arrays), stacked_names, jax.tree.structure(model))
        self._context_length = base.config.context_length
        del model, adapters, arrays  # The moments take their memory.

        self._adam = self._adam_state(0, _zeros_like(self._adapters), _zeros_like(self._adapters))
        self._gradients = _zeros_like(self._adapters)
        self._has_gradients = False
        self._snapshot = self._new_snapshot()
        self._is_snapshot_current = True

    def _adam_state(self, steps: int, mu: Stacks, nu: Stacks) -> optax.ScaleByAdamState:
        """The count is placed as a step will return it, or the second step would compile again."""
        return optax.ScaleByAdamState(jax.device_put(np.int32(steps), mu[0].sharding), mu, nu)

    @property
    def model(self) -> Model:
        """Its adapters are on the host, since the KV cache may have all the device's free memory."""
        return self._frozen.model_with(jax.device_get(self._adapters))

    @property
    def steps(self) -> int:
        return int(self._adam.count)

    def forward(self, batch: Batch, backward: bool) -> tuple[list[np.ndarray], float]:
        """Return the logprobs of each example's targets, and the loss. With `backward`, add up its gradients."""
        # The next snapshot needs this one on the host. While it sampled, the copy would have held up its tokens.
        jax.copy_to_host_async(self._snapshot.matrices)

        gradients = _zeros_like(self._adapters) if backward else None
        rows = []
        for row, starts in packing.pack(batch.examples, self._context_length):
            is_long = len(row.tokens) >= packing.full_row_tokens(self._context_length)
            program = _run_long_row if is_long else _run_short_row
            gradients, result = program(self._adapters, self._frozen, gradients, row, batch.loss, batch.settings)
            rows.append((result, starts))

        logprobs: dict[int, np.ndarray] = {}
        total = 0.0
        for (loss, values), starts in jax.device_get(rows):
            total += float(loss)
            logprobs |= {at: packing.unpack(values, batch.examples[at], start) for at, start in starts.items()}

        if gradients is not None:
            gradients, norm = _add(gradients, self._gradients)
            if not math.isfinite(total + float(norm)):
                raise ValueError(f"the loss is {total} and the gradients' norm is {norm}, so they were not kept")
            self._gradients, self._has_gradients = gradients, True
        return [logprobs[at] for at in range(len(logprobs))], total

    def optim_step(self, params: AdamParams) -> dict[str, float]:
        """Apply the gradients, and return the step's metrics."""
        for name in ("learning_rate", "weight_decay", "grad_clip_norm"):
            check_number(name, getattr(params, name), 0, sys.float_info.max)
        for name in ("beta1", "beta2"):
            check_number(name, getattr(params, name), 0, 1 - 1e-7)
        check_number("eps", params.eps, 1e-30, 1)

        if not self._has_gradients:  # A client sends this step before it learns that its gradients have failed.
            return {"skipped_without_gradients": 1}

        self._adapters, self._adam, self._gradients, norm = _adam_step(
            self._adapters, self._adam, self._gradients, params.model_dump()
        )
        self._has_gradients = self._is_snapshot_current = False
        return {"grad_norm": float(norm)}

    def snapshot(self) -> ServedAdapter:
        """Return the adapter as a sampler takes it. The latest snapshot stays on the device, and older ones leave."""
        if not self._is_snapshot_current:
            self.move_snapshot_to_host()
            self._snapshot = self._new_snapshot()
            self._is_snapshot_current = True
        return self._snapshot

    def move_snapshot_to_host(self) -> None:
        matrices = self._snapshot.matrices
        matrices.update(jax.device_get(matrices))  # In place, since sampling clients and their requests hold it.

    def _new_snapshot(self) -> ServedAdapter:
        return ServedAdapter(secrets.token_bytes(32), _for_sampling(self._adapters, self._frozen))

    def tensors(self) -> Arrays:
        """Return the adapter and Adam's moments on the host, by their names in a checkpoint."""
        state = {"adapter": self._adapters, "mu": self._adam.mu, "nu": self._adam.nu}
        by_name = {part: self._frozen.by_name(jax.device_get(stacks)) for part, stacks in state.items()}
        return {f"{part}.{name}": array for part, arrays in by_name.items() for name, array in arrays.items()}

    def restore(self, read: Callable[[str, tuple[int, ...]], np.ndarray], steps: int | None) -> None:
        """Take the adapter from `read(name, shape)`, and the optimizer too if `steps` is given."""

        def restored(part: str) -> Stacks:
            return [
                jax.device_put(np.stack([read(f"{part}.{name}", old.shape[1:]) for name in names]), old.sharding)
                for names, old in zip(self._frozen.stacked_names, self._adapters, strict=True)
            ]

        self._adapters = restored("adapter")
        self._is_snapshot_current = False
        if steps is not None:
            self._adam = self._adam_state(steps, restored("mu"), restored("nu"))


@jax.jit
def _stacked(groups: list[list[jax.Array]]) -> Stacks:
    return [jnp.stack(matrices) for matrices in groups]


@jax.jit(keep_unused=True)  # So that the zeros are placed as their model is, and nothing compiles twice.
def _zeros_like(state: Stacks) -> Stacks:
    return optax.tree.zeros_like(state)


def _run_row(
    adapters: Stacks, frozen: _Frozen, gradients: Stacks | None, row: Row, loss: str, settings: Settings
) -> tuple[Stacks | None, tuple[jax.Array, jax.Array]]:
    """Return `gradients` with the row's added, if there are any, and then its loss and its logprobs."""

    def loss_and_logprobs(adapters: Stacks) -> tuple[jax.Array, jax.Array]:
        (logprobs,) = frozen.model_with(adapters).logprobs(
            row.tokens[None], row.length[None], segment_ids=row.example_ids[None], targets=row.targets[None]
        )
        tokens = Tokens(logprobs, jax.tree.map(jnp.asarray, row.inputs), jnp.asarray(row.example_ids[:-1]))
        return LOSSES[loss].per_token(tokens, settings).sum(), logprobs

    if gradients is None:
        return None, loss_and_logprobs(adapters)
    result, own = jax.value_and_grad(loss_and_logprobs, has_aux=True)(adapters)
    return optax.tree.add(gradients, own), result


_run_short_row = jax.jit(_run_row, static_argnames="loss", donate_argnames="gradients")
# The GPU would wait while XLA updates a CUDA graph. A long row's kernels take longer than their launches anyway.
_run_long_row = jax.jit(
    _run_row,
    static_argnames="loss",
    donate_argnames="gradients",
    compiler_options={"xla_gpu_enable_command_buffer": ""},
)


@functools.partial(jax.jit, donate_argnames="new")
def _add(new: Stacks, earlier: Stacks) -> tuple[Stacks, jax.Array]:
    total = optax.tree.add(new, earlier)
    return total, optax.tree.norm(total)


@functools.partial(jax.jit, donate_argnames=("adapters", "adam", "gradients"))
def _adam_step(
    adapters: Stacks, adam: optax.ScaleByAdamState, gradients: Stacks, params: dict[str, float]
) -> tuple[Stacks, optax.ScaleByAdamState, Stacks, jax.Array]:
    """Return the new adapters and moments, gradients of zero, and the norm of the gradients before clipping."""
    norm = optax.tree.norm(gradients)
    limit = params["grad_clip_norm"]
    clipped = optax.tree.scale(jnp.where((limit > 0) & (norm > limit), limit / norm, 1), gradients)

    updates, adam = optax.scale_by_adam(params["beta1"], params["beta2"], params["eps"]).update(clipped, adam)
    updates = optax.tree.add_scale(updates, params["weight_decay"], adapters)
    adapters = optax.tree.add_scale(adapters, -params["learning_rate"], updates)
    return adapters, adam, optax.tree.zeros_like(gradients), norm


@jax.jit
def _for_sampling(adapters: Stacks, frozen: _Frozen) -> dict[lora.Site, tuple[jax.Array, jax.Array]]:
    model = frozen.model_with(adapters)
    return {site: (*adapter.arrays(model.dtype),) for site, adapter in lora.adapters_of(model).items()}
