"""Assigns each traced kernel to a part of the step.

Our own kernels and the libraries' are known by their names. XLA's names say little, so its kernels are known by
their place: every layer runs a norm, the qkv product, attention, the out product, the router, and then the experts.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from bridge.tools.kernel_trace import Kernel

Part = Literal["experts", "router", "dense", "attention", "head", "sampler", "backward", "rest"]

_ROUTER = re.compile(r"_(logits|choose)$")
# The bridge's other Triton kernels begin with an underscore too. `_Z` begins a mangled C++ name.
_EXPERTS = re.compile(r"_(?!(logits|choose)$)[a-z]")
_ATTENTION = re.compile(r"rotate_and_store|attend_tiles|merge_parts|query_gradients|key_gradients")
_SCREEN = re.compile(r"round_states|bound_scores|multiply_survivors")
_PRODUCT = re.compile(r"gemm|gemv|nvjet|cutlass|multiply_tiles")
_FEWEST_BEFORE_EXPERTS = 4  # Fewer kernels between two of the experts' only ran beside them, on another stream.


class Placed(NamedTuple):
    kernel: Kernel
    part: Part


class Step(NamedTuple):
    layers: list[list[Placed]]
    ending: list[Placed]  # The head, the sampler, and what prepares the next step.

    @property
    def kernels(self) -> list[Placed]:
        return [placed for layer in self.layers for placed in layer] + self.ending


class _Layer(NamedTuple):
    before: list[Kernel]  # Since the experts of the layer before.
    experts: list[Kernel]


def split_into_steps(kernels: Sequence[Kernel], num_layers: int) -> list[Step]:
    """Split a trace that begins with a step. A trace can have gaps, so a step that lacks a layer is left out."""
    layers, rest = _split_at_experts(kernels)

    # The head and the sampler run before the next step's first layer, so those layers have the most kernels.
    by_kernels = sorted(range(1, len(layers)), key=lambda index: len(layers[index].before), reverse=True)
    later_steps = max(0, round(len(layers) / num_layers) - 1)
    firsts = [0, *sorted(by_kernels[:later_steps])]
    usual = max((len(layers[index].before) for index in by_kernels[later_steps:]), default=len(kernels))

    endings = []
    for first in firsts[1:]:
        before, experts = layers[first]
        endings.append(before[:-usual])
        layers[first] = _Layer(before[-usual:], experts)

    steps = [
        Step([_place_layer(layer) for layer in layers[first:end]], _place_ending(ending))
        for first, end, ending in zip(firsts, [*firsts[1:], len(layers)], [*endings, rest], strict=True)
        if end - first == num_layers
    ]
    if not steps:
        raise _unrecognised(kernels)
    return steps


def place_training_step(kernels: Sequence[Kernel]) -> list[Placed]:
    """Assign each kernel of a training step to its part.

    The experts' two passes share kernels, so their work after the head counts as the backward pass. The head and the
    loss are the longest stretch between two of the experts' kernels, if attention is not counted.
    """
    named = [Placed(kernel, _training_part(kernel.name)) for kernel in kernels]
    experts = [index for index, each in enumerate(named) if each.part == "experts"]
    if len(experts) < 2:
        raise _unrecognised(kernels)

    def duration(stretch: range) -> float:
        return sum(named[index].kernel.duration_us for index in stretch if named[index].part != "attention")

    head = max((range(first + 1, last) for first, last in itertools.pairwise(experts)), key=duration)

    placed = []
    for index, (kernel, part) in enumerate(named):
        if index in head and part != "attention":
            part = "head"
        elif index >= head.stop and part == "experts":
            part = "backward"
        placed.append(Placed(kernel, part))
    return placed


def _unrecognised(kernels: Sequence[Kernel]) -> RuntimeError:
    names = ", ".join(sorted({kernel.name[:60] for kernel in kernels})) or "none"
    return RuntimeError(f"the trace shows no step with the experts' Triton kernels. It has: {names}")


def _training_part(name: str) -> Part:
    if _EXPERTS.match(name):
        return "experts"
    if _ATTENTION.search(name):
        return "attention"
    return "dense" if _PRODUCT.search(name) else "rest"


def _split_at_experts(kernels: Sequence[Kernel]) -> tuple[list[_Layer], list[Kernel]]:
    """Return the layers, and the kernels after the last layer."""
    layers: list[_Layer] = []
    others: list[Kernel] = []
    for kernel in kernels:
        if not _EXPERTS.match(kernel.name):
            others.append(kernel)
            continue

        if layers and len(others) < _FEWEST_BEFORE_EXPERTS:
            layers[-1].experts.extend([*others, kernel])
        else:
            layers.append(_Layer(others, [kernel]))
        others = []
    return layers, others


def _place_layer(layer: _Layer) -> list[Placed]:
    kernels = layer.before
    products = _named_products(kernels)

    # For many tokens, XLA runs the router, and that begins with the layer's last product.
    fused = [index for index, kernel in enumerate(kernels) if _ROUTER.match(kernel.name)]
    router = fused[0] if fused else max(products, default=len(kernels))
    products = [index for index in products if index < router]
    if len(products) < 2:
        products = _longest(kernels[:router], 2)
    qkv = min(products, default=router)
    out = max(products, default=router)

    placed = []
    for index, kernel in enumerate(kernels):
        if _ATTENTION.search(kernel.name) or qkv < index < out:
            placed.append(Placed(kernel, "attention"))
        else:
            placed.append(Placed(kernel, "dense" if index < router else "router"))
    for kernel in layer.experts:
        placed.append(Placed(kernel, "attention" if _ATTENTION.search(kernel.name) else "experts"))
    return placed


def _place_ending(kernels: Sequence[Kernel]) -> list[Placed]:
    """Divide a step's last kernels between the head and the sampler. The last norm counts with an unscreened head."""
    if any(_SCREEN.search(kernel.name) for kernel in kernels):  # The sampler draws its noise before the screen runs.
        return [Placed(kernel, "head" if _SCREEN.search(kernel.name) else "sampler") for kernel in kernels]

    head = min(_named_products(kernels) or _longest(kernels, 1), default=0)
    return [Placed(kernel, "head" if index <= head else "sampler") for index, kernel in enumerate(kernels)]


def _named_products(kernels: Sequence[Kernel]) -> list[int]:
    names = [kernel.name for kernel in kernels]
    return [index for index, name in enumerate(names) if _PRODUCT.search(name) and not _ATTENTION.search(name)]


def _longest(kernels: Sequence[Kernel], count: int) -> list[int]:
    """Return the indices of the longest kernels. Only its duration marks one token's product, which is a plain sum."""
    unnamed = [index for index, kernel in enumerate(kernels) if not _ATTENTION.search(kernel.name)]
    return sorted(unnamed, key=lambda index: kernels[index].duration_us)[-count:]
