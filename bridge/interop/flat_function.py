"""A user's torch function as the body of a custom call, and that body under torch's `vmap` and autograd."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import torch
from jax.tree_util import PyTreeDef
from torch.overrides import TorchFunctionMode

from bridge.interop.trees import PyTree, torch_zeros

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class FlatFunction:
    """A function from a list of tensors to a list of tensors."""

    body: Callable[[Tensors, Tensors], None]  # `body(out, inputs)` writes `out`.
    results: list[jax.ShapeDtypeStruct]

    def vmap(self, size: int, batched: Sequence[bool]) -> "FlatFunction":
        """The same function for `size` examples at once. `batched` says which inputs have an axis for them."""
        input_axes = [0 if is_batched else None for is_batched in batched]

        def one_example(out: Tensors, inputs: Tensors) -> Tensors:
            with _OutAsCopy():
                self.body(out, inputs)
            return out

        def all_examples(out: Tensors, inputs: Tensors) -> None:
            torch.vmap(one_example, in_dims=(0, input_axes))(list(out), list(inputs))

        results = [jax.ShapeDtypeStruct((size, *result.shape), result.dtype) for result in self.results]
        return FlatFunction(all_examples, results)

    def gradients(
        self, out: Tensors, inputs: Tensors, cotangents: Mapping[int, torch.Tensor], *, wanted: Sequence[int]
    ) -> None:
        """Run the function again under autograd, and write to `out` the gradients of the inputs at `wanted`.

        `cotangents` has the gradients of those results that have one, by their index.
        """
        inputs = [tensor.detach().requires_grad_(index in wanted) for index, tensor in enumerate(inputs)]
        results = torch_zeros(self.results, out[0].device)
        with torch.enable_grad(), _OutAsCopy():
            self.body(results, inputs)

        connected = [index for index in cotangents if results[index].requires_grad]
        if not connected:
            raise ValueError("torch's autograd sees no path from the function's inputs to its results")

        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(
                outputs=[results[index] for index in connected],
                inputs=[inputs[index] for index in wanted],
                grad_outputs=[cotangents[index] for index in connected],
                materialize_grads=True,
            )
        _copy_results(gradients, out)


def flatten(function: Callable[..., PyTree], in_tree: PyTreeDef, result_shapes: PyTree) -> FlatFunction:
    """`in_tree` is the structure of `(args, kwargs)`. The body checks that the function keeps its contract."""
    results, out_tree = jax.tree.flatten(result_shapes)
    takes_out = _takes_out(function)

    def body(out: Tensors, inputs: Tensors) -> None:
        args, kwargs = jax.tree.unflatten(in_tree, inputs)
        versions = _versions(inputs)
        shapes = _shapes(out)

        if takes_out:
            function(*args, **kwargs, out=jax.tree.unflatten(out_tree, out))
        else:
            _copy_results(function(*args, **kwargs), out)

        if _versions(inputs) != versions:
            raise ValueError("the torch function changed an input in place, and with it the caller's JAX array")
        if _shapes(out) != shapes:
            raise ValueError(f"the torch function resized `out` from {shapes} to {_shapes(out)}")

    return FlatFunction(body, results)


class _OutAsCopy(TorchFunctionMode):
    """Turns `op(..., out=t)`, which autograd and `vmap` refuse, into `t.copy_(op(...))`, which they take."""

    def __torch_function__(
        self, func: Callable[..., PyTree], types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        kwargs = dict(kwargs or {})
        out = kwargs.pop("out", None)
        result = func(*args, **kwargs)
        if out is None:
            return result

        _copy_results(result, jax.tree.leaves(out))
        return out


def _takes_out(function: Callable[..., PyTree]) -> bool:
    try:
        return "out" in inspect.signature(function).parameters
    except ValueError:  # Torch's built-in functions have no signature.
        return False


def _versions(tensors: Tensors) -> list[int]:
    """How often each has been changed in place."""
    return [tensor._version for tensor in tensors]


def _shapes(tensors: Tensors) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors]


def _copy_results(results: PyTree, out: Tensors) -> None:
    if isinstance(results, tuple):
        results = tuple(results)  # Named results, such as those of `torch.sort`, are not pytrees.
    leaves = jax.tree.leaves(results)

    returned = [_describe(leaf) for leaf in leaves]
    expected = [_describe(tensor) for tensor in out]
    if returned != expected:
        raise ValueError(f"the torch function returned {returned}, but result_shapes says {expected}")

    for source, target in zip(leaves, out, strict=True):
        target.copy_(source)


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return type(value).__name__
