"""Other ways to launch the kernels that JAX launches, for machines that lack the card."""

import functools
import hashlib
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import torch

# Else the interpreter's first run imports Gluon, which then keeps the patched `static_range` and cannot compile.
import triton.experimental.gluon.language  # noqa: F401
import triton.language as tl
from triton import JITFunction
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from jax_moe.ops.launch import Blocks, Launcher

UNWRITTEN = np.nan
# Triton would test each integer sum and product for overflow, and then drop the answer, since `debug` is off.
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_RESULTS = {}


@dataclass(frozen=True)
class Interpreter(Launcher):
    """Runs a kernel's own source in Triton's interpreter, in float32. Outputs start as NaN."""

    def __call__(self, call):
        arrays = [each.array if isinstance(each, Blocks) else each for each in call.inputs]
        return jax.pure_callback(lambda *arrays: interpret(call, arrays), call.outputs, *arrays)


def argument(given, tensor):
    if isinstance(given, Blocks):
        return TensorDescriptor.from_tensor(tensor.view(given.shape), list(given.block))
    return given if isinstance(given, int) else tensor


def interpret(call, arrays):
    """Many tests repeat a launch on the same bytes, and the interpreter then runs it only once."""
    arrays = list(map(np.asarray, arrays))
    contents = [(each.shape, each.dtype, hashlib.sha256(each.tobytes()).digest()) for each in arrays]
    kinds = [each[1:] if isinstance(each, Blocks) else isinstance(each, int) for each in call.inputs]
    key = call.kernel.fn, repr((contents, kinds, call.outputs, call.constants, call.grid, call.aliases))
    if key not in _RESULTS:
        _RESULTS[key] = _run_in_interpreter(call, arrays)
    return [each.copy() for each in _RESULTS[key]]


def _run_in_interpreter(call, arrays):
    inputs = [torch.from_numpy(np.array(array)) for array in arrays]
    outputs = [torch.from_numpy(np.full(each.shape, UNWRITTEN, each.dtype)) for each in call.outputs]
    for index, output in call.aliases.items():
        outputs[output] = inputs[index]

    rewritten = functools.cache(lambda function: interpreter.InterpretedFunction(function).rewrite())

    def call_inner(function, *arguments, **named):
        return rewritten(function.fn)(*arguments, **named)

    # The interpreter holds each scalar as an array of one number, which NumPy 2.4 no longer takes for an index.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with (
        mock.patch.object(JITFunction, "__call__", call_inner),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_index_too),
        mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        mock.patch.object(tl, "condition", lambda value, **hints: value),  # The interpreter takes any for true.
        np.errstate(all="ignore"),
    ):
        library = interpreter._patch_lang(tl.zeros.fn)  # For Triton's own functions, which were made to be compiled.
        try:
            kernel = interpreter.InterpretedFunction(call.kernel.fn)
            kernel[call.grid](*map(argument, call.inputs, inputs), *outputs, **call.constants)
        finally:
            library.restore()
    return [output.numpy() for output in outputs]


@dataclass(frozen=True)
class ThroughTorch(Launcher):
    """Runs the compiled kernel on the GPU through Triton's own launcher, for a JAX that is on the CPU."""

    def __call__(self, call):
        def on_card(array):
            raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
            return raw.cuda().view(getattr(torch, array.dtype.name))

        def run(*arrays):
            inputs = list(map(on_card, arrays))
            outputs = [on_card(np.zeros(each.shape, each.dtype)) for each in call.outputs]
            for index, output in call.aliases.items():
                outputs[output] = inputs[index]
            compiled[(*call.grid, 1)](*map(argument, call.inputs, inputs), *outputs, *call.constants.values())
            pairs = zip(outputs, call.outputs, strict=True)
            return [out.view(torch.uint8).cpu().numpy().view(each.dtype).reshape(each.shape) for out, each in pairs]

        compiled = self.compile(call)
        arrays = [each.array if isinstance(each, Blocks) else each for each in call.inputs]
        return jax.pure_callback(run, call.outputs, *arrays)


@dataclass(frozen=True)
class OnThisCard(Launcher):
    """Runs the kernels of an older card on this one."""

    @property
    def device_capability(self):
        return int(10 * float(jax.local_devices()[0].compute_capability))
