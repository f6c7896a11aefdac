"""`torch_call`: any torch function as a JAX operation, with torch's own autograd and `vmap` as its rules."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.custom_batching import custom_vmap
from torch.overrides import TorchFunctionMode

from bridge.interop import dlpack
from bridge.interop.custom_call import custom_call, shapes_of, varying_like
from bridge.interop.device import on_gpu, torch_device

Tensors = Sequence[torch.Tensor]
Shapes = Sequence[jax.ShapeDtypeStruct]
Body = Callable[[Tensors, Tensors], None]  # Writes its first argument from its second.


class _OutAsCopy(TorchFunctionMode):
    """Turns `op(..., out=t)`, which autograd and `vmap` refuse, into `t.copy_(op(...))`, which they take."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        out = kwargs.pop("out", None)
        result = func(*args, **kwargs)
        if out is None:
            return result
        _copy_results(result, jax.tree.leaves(out))
        return out


def _copy_results(results: Any, out: Tensors) -> None:
    def describe(leaves: Sequence[Any]) -> list[str]:
        return [f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__ for x in leaves]

    # Named results, such as those of `torch.sort`, are not pytrees.
    leaves = jax.tree.leaves(tuple(results) if isinstance(results, tuple) else results)
    if describe(leaves) != describe(out):
        raise ValueError(f"the torch function returned {describe(leaves)}, but result_shapes says {describe(out)}")
    for source, target in zip(leaves, out, strict=True):
        target.copy_(source)


def _takes_out(fn: Callable[..., Any]) -> bool:
    try:
        return "out" in inspect.signature(fn).parameters
    except ValueError:  # Torch's built-in functions have no signature.
        return False


def _flat_body(fn: Callable[..., Any], in_tree: Any, out_tree: Any) -> Body:
    takes_out = _takes_out(fn)

    def body(out: Tensors, inputs: Tensors) -> None:
        args, kwargs = in_tree.unflatten(inputs)
        versions, shapes = [x._version for x in inputs], [list(x.shape) for x in out]
        if takes_out:
            fn(*args, **kwargs, out=out_tree.unflatten(out))
        else:
            _copy_results(fn(*args, **kwargs), out)
        if versions != [x._version for x in inputs]:
            raise ValueError("the torch function changed an input in place, and with it the caller's JAX array")
        if shapes != [list(x.shape) for x in out]:
            raise ValueError(f"the torch function resized `out` from {shapes} to {[list(x.shape) for x in out]}")

    return body


def _batched(body: Body, results: Shapes, size: int, batched: Sequence[bool]) -> tuple[Body, Shapes]:
    def one(out: Tensors, inputs: Tensors) -> Tensors:
        with _OutAsCopy():
            body(out, inputs)
        return out

    def every(out: Tensors, inputs: Tensors) -> None:
        torch.vmap(one, (0, [0 if flag else None for flag in batched]))(list(out), list(inputs))

    return every, [jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for each in results]


def _forward(body: Body, results: Shapes, capture: bool) -> Callable[..., list[jax.Array]]:
    @custom_vmap
    def call(*inputs: jax.Array) -> list[jax.Array]:
        if capture and on_gpu():  # XLA may capture the very first call, where no library can start up.
            with torch.no_grad():
                body(dlpack.zeros(results, torch_device()), dlpack.zeros(inputs, torch_device()))
        return custom_call(body, list(results), inputs, capture=capture)

    @call.def_vmap
    def rule(size: int, batched: Sequence[bool], *inputs: jax.Array) -> Any:
        return _forward(*_batched(body, results, size, batched), capture)(*inputs), [True] * len(results)

    return call


def _backward(body: Body, results: Shapes, wanted: Sequence[int]) -> Callable[..., list[jax.Array]]:
    """Runs the function again under autograd, for the gradients of the inputs at `wanted`."""

    def gradients(out: Tensors, inputs: Tensors, cotangents: dict[int, torch.Tensor]) -> None:
        inputs = [x.detach().requires_grad_(index in wanted) for index, x in enumerate(inputs)]
        outputs = dlpack.zeros(results, out[0].device)
        with torch.enable_grad(), _OutAsCopy():
            body(outputs, inputs)
        live = [index for index in cotangents if outputs[index].requires_grad]
        if not live:
            raise ValueError("torch's autograd sees no path from the function's inputs to its results")
        with torch.autograd.set_multithreading_enabled(False):
            ends, starts = [outputs[i] for i in live], [inputs[i] for i in wanted]
            found = torch.autograd.grad(ends, starts, [cotangents[i] for i in live], materialize_grads=True)
        _copy_results(found, out)

    @custom_vmap
    def call(inputs: list[jax.Array], cotangents: dict[int, jax.Array]) -> list[jax.Array]:
        return custom_call(gradients, shapes_of([inputs[i] for i in wanted]), inputs, cotangents, capture=False)

    @call.def_vmap
    def rule(size: int, batched: Any, *operands: Any) -> Any:
        # Each example has its own gradient even for an input that all share.
        spread = jax.tree.map(
            lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)), list(operands), batched
        )
        every, shapes = _batched(body, results, size, [True] * len(operands[0]))
        return _backward(every, shapes, wanted)(*spread), [True] * len(wanted)

    return call


def _differentiable(body: Body, results: Shapes, capture: bool) -> Callable[..., list[jax.Array]]:
    forward = _forward(body, results, capture)

    def remember(*primals: Any) -> Any:
        inputs = [primal.value for primal in primals]
        # Not which of them are perturbed: a cached trace would hand that to another differentiation's backward pass.
        return forward(*inputs), inputs

    def pull_back(inputs: list[jax.Array], cotangents: Any) -> Any:
        wanted = [index for index, each in enumerate(inputs) if jnp.issubdtype(each.dtype, jnp.inexact)]
        given = {i: each for i, each in enumerate(cotangents) if isinstance(each, jax.Array)}
        found = dict(zip(wanted, _backward(body, results, wanted)(inputs, given), strict=True)) if given else {}
        return tuple(found.get(index) for index in range(len(inputs)))

    call = jax.custom_vjp(lambda *inputs: forward(*inputs))
    call.defvjp(remember, pull_back, symbolic_zeros=True)
    return call


def torch_call(fn: Callable[..., Any], result_shapes: Any, capture: bool = False) -> Callable[..., Any]:
    """Make a JAX operation of a torch function. `grad` uses torch's autograd, and `vmap` uses `torch.vmap`.

    Args:
        fn: Gets a tensor for each array, and must not change or keep them. If it has a parameter named `out`, it
            writes there, straight into XLA's buffers. Otherwise what it returns is copied once.
        result_shapes: A pytree of objects with `shape` and `dtype`, such as `jax.ShapeDtypeStruct`.
        capture: Let XLA record `fn` in its CUDA graph. A replay runs no Python, so `fn` must not read values on the
            host. It is also run once on zeros for each new set of shapes.
    """
    results, out_tree = jax.tree.flatten(shapes_of(result_shapes))
    if not results:
        raise ValueError("result_shapes is empty, and XLA drops a call that has no result")

    @jax.jit
    def call(*args: Any, **kwargs: Any) -> Any:
        inputs, in_tree = jax.tree.flatten((args, kwargs))
        operation = _differentiable(_flat_body(fn, in_tree, out_tree), results, capture)
        return jax.tree.unflatten(out_tree, operation(*varying_like(inputs, inputs)))

    return call
