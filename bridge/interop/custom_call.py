"""The custom call that runs torch on XLA's buffers. Only this file uses the experimental `buffer_callback`."""

import atexit
import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback

from bridge.interop import dlpack
from bridge.interop.streams import on_xla_stream

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class _Callback:
    """Equal for equal bodies, so that JAX reuses a compiled call instead of leaking a new one."""

    body: Callable[..., None]

    def __call__(self, context: Any, out: Any, *args: Any) -> None:
        out, args = jax.tree.map(dlpack.as_tensor, (out, args))
        with on_xla_stream(context, jax.tree.leaves(out)[0].device), torch.no_grad():
            self.body(out, *args)


@functools.cache
def _wait_at_exit() -> None:
    """A callback that starts while Python shuts down aborts the process, so let those in flight finish first."""

    @atexit.register
    def wait() -> None:
        for array in jax.live_arrays():
            with suppress(RuntimeError, ValueError):  # Nobody is left to hear that a computation failed.
                array.block_until_ready()


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def varying_like(tree: Tree, others: Any) -> Tree:
    """Inside `shard_map`, mark `tree` as differing between ranks wherever any of `others` does."""
    axes = {axis for leaf in jax.tree.leaves(others) for axis in jax.typeof(leaf).manual_axis_type.varying}

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - jax.typeof(leaf).manual_axis_type.varying))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def _no_tangent(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "a torch call has first derivatives in reverse mode only: grad and vjp work, jvp and second derivatives do not"
    )


def custom_call(body: Callable[..., None], results: Any, *args: Any, capture: bool) -> Any:
    """Run `body(out, *args)` on tensors that view XLA's buffers.

    With `capture`, the body runs while XLA records its CUDA graph, and not when the graph is replayed.
    """
    _wait_at_exit()
    # `has_side_effect` would make every dispatch ten times slower.
    call = jax.custom_jvp(buffer_callback(_Callback(body), results, command_buffer_compatible=capture))
    call.defjvp(_no_tangent)
    return varying_like(call(*args), args)
