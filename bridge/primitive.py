"""The custom call that runs torch on XLA's buffers. Only this file uses the experimental `buffer_callback`."""

import atexit
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback

from bridge import dlpack


@dataclass(frozen=True)
class _Callback:
    """Equal for equal bodies, so that JAX reuses a compiled call instead of leaking a new one."""

    body: Callable[..., None]

    def __call__(self, context: Any, out: Any, *args: Any) -> None:
        out, args = jax.tree.map(dlpack.as_tensor, (out, args))
        with dlpack.on_xla_stream(context, jax.tree.leaves(out)[0].device), torch.no_grad():
            self.body(out, *args)


@functools.cache
def _wait_at_exit() -> None:
    """A callback that starts while Python shuts down aborts the process, so let those in flight finish first."""

    @atexit.register
    def wait() -> None:
        for array in jax.live_arrays():
            with suppress(RuntimeError, ValueError):  # Nobody is left to hear that a computation failed.
                array.block_until_ready()


def custom_call(body: Callable[..., None], results: Any, *args: Any, capture: bool) -> Any:
    """Run `body(out, *args)` on tensors that view XLA's buffers.

    With `capture`, the body runs while XLA records its CUDA graph, and not when the graph is replayed.
    """
    _wait_at_exit()
    # `has_side_effect` would make every dispatch ten times slower.
    return buffer_callback(_Callback(body), results, command_buffer_compatible=capture)(*args)


@dataclass(frozen=True)
class _UserFunction:
    fn: Callable[..., Any]
    takes_out: bool

    def __call__(self, out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = jax.tree.leaves((args, kwargs))
        versions = [tensor._version for tensor in inputs]
        if self.takes_out:
            self._write(out, args, kwargs)
        else:
            _copy_results(self.fn(*args, **kwargs), out)
        if versions != [tensor._version for tensor in inputs]:
            raise ValueError("the torch function changed an input in place, and with it the caller's JAX array")

    def _write(self, out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shapes = [tensor.shape for tensor in jax.tree.leaves(out)]
        self.fn(*args, **kwargs, out=out)
        for shape, tensor in zip(shapes, jax.tree.leaves(out), strict=True):
            if tensor.shape != shape:
                raise ValueError(f"the torch function resized `out` from {list(shape)} to {list(tensor.shape)}")


def _copy_results(results: Any, out: Any) -> None:
    def describe(tree: Any) -> list[str]:
        return [
            f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else type(leaf).__name__
            for leaf in jax.tree.leaves(tree)
        ]

    if isinstance(results, tuple):
        results = tuple(results)  # Named results, such as those of `torch.sort`, are not pytrees.
    if describe(results) != describe(out):
        raise ValueError(f"the torch function returned {describe(results)}, but result_shapes says {describe(out)}")
    for source, target in zip(jax.tree.leaves(results), jax.tree.leaves(out), strict=True):
        target.copy_(source)


def _takes_out(fn: Callable[..., Any]) -> bool:
    try:
        return "out" in inspect.signature(fn).parameters
    except ValueError:  # Torch's built-in functions have no signature.
        return False


def _warm_up(body: Callable[..., None], *trees: Any) -> None:
    """Run once on zeros: XLA may capture the very first call, where no library can initialise itself."""
    device = dlpack.torch_device()

    def zeros(array: Any) -> torch.Tensor:
        return torch.zeros(array.shape, dtype=dlpack.torch_dtype(array.dtype), device=device)

    with torch.no_grad():
        body(*jax.tree.map(zeros, trees))


def torch_call(fn: Callable[..., Any], result_shapes: Any, capture: bool = False) -> Callable[..., Any]:
    """Make a JAX operation of a torch function.

    Args:
        fn: Gets a tensor for each array, and must not change or keep them. If it has a parameter named `out`, it
            writes there, straight into XLA's buffers. Otherwise what it returns is copied once.
        result_shapes: A pytree of objects with `shape` and `dtype`, such as `jax.ShapeDtypeStruct`.
        capture: Let XLA record `fn` in its CUDA graph. A replay runs no Python, so `fn` must not read values on the
            host. It is also run once on zeros for each new set of shapes.
    """
    results = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), result_shapes)
    if not jax.tree.leaves(results):
        raise ValueError("result_shapes is empty, and XLA drops a call that has no result")
    body = _UserFunction(fn, _takes_out(fn))

    @jax.jit
    def call(*args: Any, **kwargs: Any) -> Any:
        operands = jax.tree.map(jnp.asarray, (args, kwargs))
        if capture and dlpack.on_gpu():
            _warm_up(body, results, *operands)
        return custom_call(body, results, *operands, capture=capture)

    return call
