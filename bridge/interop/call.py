"""`torch_call`: any torch function as a JAX operation, with torch's own autograd and `vmap` as its rules."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from bridge.interop.custom_call import custom_call, run_on_zeros
from bridge.interop.device import on_gpu
from bridge.interop.flat_function import FlatFunction, flatten
from bridge.interop.trees import PyTree, broadcast_unbatched, shapes_of, varying_like

Arrays = list[jax.Array]
Operation = Callable[..., Arrays]


def torch_call(fn: Callable[..., PyTree], result_shapes: PyTree, capture: bool = False) -> Callable[..., PyTree]:
    """Make a JAX operation of a torch function. `grad` uses torch's autograd, and `vmap` uses `torch.vmap`.

    Args:
        fn: Gets a tensor for each array, and must not change or keep them. If it has a parameter named `out`, it
            writes there, straight into XLA's buffers. Otherwise what it returns is copied once.
        result_shapes: A pytree of objects with `shape` and `dtype`, such as `jax.ShapeDtypeStruct`.
        capture: Let XLA record `fn` in its CUDA graph. A replay runs no Python, so `fn` must not read values on the
            host. It is also run once on zeros for each new set of shapes.
    """
    result_shapes = shapes_of(result_shapes)
    out_tree = jax.tree.structure(result_shapes)
    if not jax.tree.leaves(result_shapes):
        raise ValueError("result_shapes is empty, and XLA drops a call that has no result")

    @jax.jit
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        inputs, in_tree = jax.tree.flatten((args, kwargs))
        inputs = varying_like(inputs, inputs)
        operation = _differentiable(flatten(fn, in_tree, result_shapes), capture)
        return jax.tree.unflatten(out_tree, operation(*inputs))

    return call


def _differentiable(function: FlatFunction, capture: bool) -> Operation:
    forward = _forward(function, capture)

    @jax.custom_vjp
    def call(*inputs: jax.Array) -> Arrays:
        return forward(*inputs)

    def fwd(*primals: CustomVJPPrimal) -> tuple[Arrays, Arrays]:
        inputs = [primal.value for primal in primals]
        # Which of them are perturbed is not saved: a cached trace would hand that to another backward pass.
        return forward(*inputs), inputs

    def bwd(inputs: Arrays, cotangents: Sequence[jax.Array | SymbolicZero]) -> tuple[jax.Array | None, ...]:
        nonzero = {index: each for index, each in enumerate(cotangents) if isinstance(each, jax.Array)}
        if not nonzero:
            return (None,) * len(inputs)

        wanted = [index for index, each in enumerate(inputs) if jnp.issubdtype(each.dtype, jnp.inexact)]
        gradients = _backward(function, wanted)(inputs, nonzero)
        by_index = dict(zip(wanted, gradients, strict=True))
        return tuple(by_index.get(index) for index in range(len(inputs)))

    call.defvjp(fwd, bwd, symbolic_zeros=True)
    return call


def _forward(function: FlatFunction, capture: bool) -> Operation:
    @custom_vmap
    def call(*inputs: jax.Array) -> Arrays:
        if capture and on_gpu():
            run_on_zeros(function.body, function.results, inputs)
        return custom_call(function.body, function.results, inputs, capture=capture)

    @call.def_vmap
    def rule(size: int, batched: Sequence[bool], *inputs: jax.Array) -> tuple[Arrays, list[bool]]:
        results = _forward(function.vmap(size, batched), capture)(*inputs)
        return results, [True] * len(results)

    return call


def _backward(function: FlatFunction, wanted: Sequence[int]) -> Operation:
    """From the inputs and the results' cotangents, the gradients of the inputs at `wanted`."""
    body = functools.partial(function.gradients, wanted=wanted)

    @custom_vmap
    def call(inputs: Arrays, cotangents: dict[int, jax.Array]) -> Arrays:
        shapes = shapes_of([inputs[index] for index in wanted])
        return custom_call(body, shapes, inputs, cotangents, capture=False)

    @call.def_vmap
    def rule(size: int, batched: PyTree, inputs: Arrays, cotangents: dict[int, jax.Array]) -> tuple[Arrays, list[bool]]:
        # Each example has its own gradient, even for an input that all share.
        batched_inputs, batched_cotangents = batched
        inputs = broadcast_unbatched(inputs, batched_inputs, size)
        cotangents = broadcast_unbatched(cotangents, batched_cotangents, size)

        for_all_examples = function.vmap(size, [True] * len(inputs))
        gradients = _backward(for_all_examples, wanted)(inputs, cotangents)
        return gradients, [True] * len(gradients)

    return call
