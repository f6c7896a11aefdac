"""Launches Triton kernels as XLA custom calls, with no torch. Only this file uses jaxlib's private builder for them."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import triton
from jax._src.lib import gpu_triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import ASTSource, CompiledKernel

_TYPES = {"bfloat16": "bf16", "float32": "fp32", "int32": "i32", "int8": "i8", "float8_e4m3fn": "fp8e4nv"}
_ALIGNMENT = 16  # Of every buffer of XLA's, in bytes.
WARP_SIZE = 32
_builder: Any = gpu_triton  # It has its functions only where JAX for CUDA is installed.


class Blocks(NamedTuple):
    """An array that a kernel reads as a matrix, a block at a time. From Hopper on, the copy engine (TMA) does that."""

    array: jax.Array
    columns: int
    block: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.array.shape) // self.columns, self.columns


Argument = jax.Array | Blocks | int


@dataclass(frozen=True, kw_only=True)
class KernelCall:
    """One launch of a kernel, whose parameters are its inputs, its outputs and then its constants."""

    kernel: triton.JITFunction
    inputs: Sequence[Argument]
    outputs: Sequence[jax.ShapeDtypeStruct]
    constants: Mapping[str, object]
    grid: tuple[int, int]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    # From an input's index to that of the output which overwrites it. The kernel gets that array twice.
    aliases: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Launcher:
    capability: int  # 90 for an H100.

    def __call__(self, call: KernelCall) -> Sequence[jax.Array]:
        """Put the call into the program that JAX is tracing, and return its outputs."""
        compiled = self.compile(call)
        about = compiled.metadata
        code = _builder.TritonKernel(
            about.name, about.num_warps, about.num_ctas, about.shared, compiled.asm["ptx"], "", self.device_capability
        )
        parameters = _parameters([*call.inputs, *call.outputs], about.tensordesc_meta)
        serialized = _builder.TritonKernelCall(code, *call.grid, 1, parameters).to_proto(about.name, b"")

        operands = {index: each for index, each in enumerate(call.inputs) if not isinstance(each, int)}
        aliases = {list(operands).index(index): output for index, output in call.aliases.items()}
        run = jax.ffi.ffi_call(
            "triton_kernel_call_ffi", call.outputs, input_output_aliases=aliases, vmap_method="sequential"
        )
        arrays = [each.array if isinstance(each, Blocks) else each for each in operands.values()]
        return run(*arrays, opaque=zlib.compress(serialized))

    @property
    def device_capability(self) -> int:
        """Return the card for which the PTX is assembled. A test overrides this, to run an older card's kernels."""
        return self.capability

    def compile(self, call: KernelCall) -> CompiledKernel:
        """Compile the kernel, or read it from Triton's cache. This needs no GPU."""
        types = [_type_of(each) for each in (*call.inputs, *call.outputs)]
        signature = dict(zip(call.kernel.arg_names, types + ["constexpr"] * len(call.constants), strict=True))
        aligned = {(index,): [["tt.divisibility", _ALIGNMENT]] for index, kind in enumerate(types) if kind[0] == "*"}
        source = ASTSource(call.kernel, signature, dict(call.constants), aligned)

        with _without_line_info():
            options = {"num_warps": call.warps, "num_stages": call.stages, "maxnreg": call.registers}
            return triton.compile(source, GPUTarget("cuda", self.capability, WARP_SIZE), options)


@contextmanager
def _without_line_info() -> Iterator[None]:
    """Keep paths out of the PTX, since they would defeat JAX's compile cache.

    Triton's own way to set this also changes the environment, and then XLA can fail to start `ptxas` on another thread.
    """
    settings = vars(triton.knobs.compilation)
    before = dict(settings)
    settings["disable_line_info"] = True
    try:
        yield
    finally:
        settings.clear()
        settings.update(before)


def _type_of(argument: Argument | jax.ShapeDtypeStruct) -> str:
    if isinstance(argument, int):
        return "i32"
    if isinstance(argument, Blocks):
        rows, columns = argument.block
        return f"tensordesc<{_TYPES[argument.array.dtype.name]}[{rows},{columns}]>"
    return "*" + _TYPES[np.dtype(argument.dtype).name]


def _parameters(
    arguments: Sequence[Argument | jax.ShapeDtypeStruct], descriptors: Sequence[Mapping[str, Any]] | None
) -> list[object]:
    """Expand the arguments as Triton's own launcher does."""
    pointer = _builder.create_array_parameter(0, _ALIGNMENT)
    scalar = _builder.create_scalar_parameter
    remaining = list(descriptors or ())

    parameters = []
    for argument in arguments:
        if isinstance(argument, int):
            parameters.append(scalar(argument, "i32"))
        elif not isinstance(argument, Blocks):
            parameters.append(pointer)
        else:
            shape, strides = argument.shape, (argument.columns, 1)
            if descriptors:
                about = remaining.pop(0)
                kind = TMA_DTYPE_DEVICE_TO_HOST[about["elem_type"]]
                parameters.append(
                    _builder.create_tma_descriptor_parameter(
                        kind, about["swizzle"], shape, strides, about["block_size"], 0
                    )
                )
            else:  # Before Hopper, Triton reads the blocks through a pointer.
                parameters += [pointer, *(scalar(size, "i64") for size in (*shape, *strides)), scalar(False, "i1")]
            parameters += [scalar(size, "i32") for size in shape] + [scalar(size, "i64") for size in strides]
    return parameters
