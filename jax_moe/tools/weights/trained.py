"""A small GPT-OSS that learns the bytes of Python's own library, in the published format with MXFP4 experts.

Seeded weights amplify rounding, route evenly and predict nothing, so they cannot judge a lossy kernel or a drafter.
"""

import functools
import logging
import operator
import sysconfig
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from flax import nnx
from tokenizers.pre_tokenizers import ByteLevel
from tqdm.auto import trange

import bridge
from bridge.spec import MXFP4_GROUP
from jax_moe.checkpoint.architectures.gpt_oss import GptOss
from jax_moe.checkpoint.canonical import TensorSpec
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.loading import load
from jax_moe.model import Model
from jax_moe.textfile import JsonObject
from jax_moe.tools.weights import hub_format
from jax_moe.tools.weights.shapes import HELD_OUT, SHAPES

logger = logging.getLogger(__name__)

_HELD_OUT_EVERY = 20  # Files.
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test"}
_INITIAL_DEVIATION = 0.02
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # Of a code's three low bits. The fourth is a sign.
# XLA's search for matrix kernels would take longer than the training.
_QUICK_COMPILE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Schedule(NamedTuple):
    shape: JsonObject
    steps: int
    batch: int
    length: int
    learning_rate: float


SCHEDULE = Schedule(SHAPES["small"], steps=600, batch=32, length=512, learning_rate=1e-3)


class _State(NamedTuple):
    parameters: nnx.State  # In float32, whatever the model's dtype.
    optimizer: optax.OptState


def write(folder: Path, schedule: Schedule, backend: str = "auto") -> None:
    """Train the model from scratch, and write it with its tokenizer and the held-out text."""
    hub_format.check_empty(folder)
    text, held_out = _library_source()
    if jax.default_backend() == "cpu":
        logger.warning("Training on a CPU takes hours, where a GPU takes a minute")

    dense_shape = {name: value for name, value in schedule.shape.items() if name != "quantization_config"}
    dense = GptOss(ConfigFile(folder, dense_shape))
    with tempfile.TemporaryDirectory(prefix="jax-moe-") as untrained:
        hub_format.write(Path(untrained), dense, functools.partial(_initial_tensors, dense))
        model = load(untrained, backend=backend)

    _train(model, schedule, text, held_out)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / HELD_OUT).write_bytes(held_out)
    _byte_tokenizer().save(str(folder / "tokenizer.json"))
    packed = GptOss(ConfigFile(folder, schedule.shape))
    hub_format.write(folder, packed, functools.partial(_trained_tensors, packed, model))


def _library_source() -> tuple[bytes, bytes]:
    """Return the text to train on, and the text to hold out. Both are ASCII, so they can be cut anywhere."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.name not in _NOT_THE_LIBRARY]
    paths = [*root.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]
    files = [source for path in sorted(paths) if (source := path.read_bytes()).isascii()]

    held_out = files[::_HELD_OUT_EVERY]
    del files[::_HELD_OUT_EVERY]
    return b"".join(files), b"".join(held_out)


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """Return a tokenizer in which a token's id is its byte."""
    alphabet = ByteLevel.alphabet()
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))  # For the bytes that do not print.
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _initial_tensors(layout: GptOss, spec: TensorSpec) -> dict[str, np.ndarray]:
    if spec.role.endswith(("norm", "bias", "sinks")):
        tensor = np.full(spec.shape, spec.role.endswith("norm"), np.float32)
    else:
        tensor = np.random.default_rng(zlib.crc32(spec.name.encode())).standard_normal(spec.shape, np.float32)
        tensor *= 1 if spec.role == "embedding" else _INITIAL_DEVIATION
    return _as_stored(layout, spec, tensor.astype(jnp.bfloat16))


def _trained_tensors(layout: GptOss, model: Model, spec: TensorSpec) -> dict[str, np.ndarray]:
    if spec.role.endswith("_scales"):  # They come with their blocks.
        return {}

    owner = model if spec.layer is None else model.blocks[spec.layer]
    tensor = np.asarray(operator.attrgetter(spec.path)(owner).get_value())
    if not spec.packed:
        return _as_stored(layout, spec, tensor.astype(jnp.bfloat16))

    (name,) = layout.recipe(spec).parts
    blocks, scales = to_mxfp4(tensor)
    return {name: blocks, name.removesuffix("_blocks") + "_scales": scales}


def _as_stored(layout: GptOss, spec: TensorSpec, tensor: np.ndarray) -> dict[str, np.ndarray]:
    recipe = layout.recipe(spec)
    return dict(zip(recipe.parts, map(np.ascontiguousarray, recipe.split(tensor)), strict=True))


def to_mxfp4(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round [experts, inputs, outputs] to the nearest MXFP4 values, and return a checkpoint's blocks and scales."""
    experts, outputs = len(matrices), matrices.shape[2]
    groups = matrices.mT.astype(np.float32, order="C").reshape(experts, outputs, -1, MXFP4_GROUP)
    magnitudes = np.abs(groups)

    # The least power of two at which a group's largest value is not clipped. The largest code, 6, is 0.75 * 2**3.
    mantissas, exponents = np.frexp(magnitudes.max(axis=-1))
    exponents = np.maximum(exponents - 3 + (mantissas > 0.75), -hub_format.UNIT_SCALE)
    magnitudes = np.ldexp(magnitudes, -exponents[..., None])

    codes = np.signbit(groups).astype(np.uint8) << 3
    for midpoint in (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2:
        codes += magnitudes > midpoint
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponents + hub_format.UNIT_SCALE).astype(np.uint8)


def _train(model: Model, schedule: Schedule, text: bytes, held_out: bytes) -> None:
    """Train the model in place, with Adam."""
    # Random embeddings of 256 bytes are nearly orthogonal, so they have nothing to learn.
    trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("embedding")))
    graph, initial, frozen = nnx.graphdef(model), nnx.state(model, trainable), nnx.state(model, nnx.Not(trainable))

    def learning_rate(step: jax.Array) -> jax.Array:
        """Rise over the first twelfth of the steps, and fall over the last third."""
        done = (step + 0.5) / schedule.steps
        return schedule.learning_rate * jnp.minimum(12 * done, 3 * (1 - done)).clip(0, 1)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate, b2=0.95))

    def rounded(parameters: nnx.State) -> nnx.State:
        return jax.tree.map(lambda new, old: new.astype(old.dtype), parameters, initial)

    @jax.jit
    def start(initial: nnx.State) -> _State:
        parameters = jax.tree.map(lambda array: array.astype(jnp.float32), initial)
        return _State(parameters, optimizer.init(parameters))

    def mean_loss(parameters: nnx.State, frozen: nnx.State, tokens: jax.Array) -> jax.Array:
        return -nnx.merge(graph, rounded(parameters), frozen).logprobs(tokens).mean()

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=_QUICK_COMPILE)
    def step(state: _State, frozen: nnx.State, tokens: jax.Array) -> tuple[_State, jax.Array]:
        loss, gradients = jax.value_and_grad(mean_loss)(state.parameters, frozen, tokens)
        updates, moments = optimizer.update(gradients, state.optimizer)
        return _State(optax.apply_updates(state.parameters, updates), moments), loss

    begun = time.perf_counter()
    next_batch = _batches(text, schedule)
    state = start(initial)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(step.lower(state, frozen, next_batch()).compile)
        if model.blocks[0].moe.backend.kernel == "ogs":
            _compile_backward_kernels(model, schedule.batch * schedule.length)
        compiling.result()

    compiled = time.perf_counter()
    for _ in trange(schedule.steps, desc="Training", unit="step", disable=None):
        state, loss = step(state, frozen, next_batch())

    # After the schedule's end the learning rate is zero, so this step learns nothing.
    state, held_out_loss = jax.block_until_ready(step(state, frozen, _batches(held_out, schedule)()))
    summary = "Compiled in %.0f s, and took %d steps in %.0f s. The loss is %.3f nats a byte, and %.3f on held-out text"
    logger.info(summary, compiled - begun, schedule.steps, time.perf_counter() - compiled, loss, held_out_loss)
    if not np.isfinite(held_out_loss):
        raise RuntimeError("the training diverged")
    nnx.update(model, rounded(jax.device_get(state.parameters)))


def _batches(text: bytes, schedule: Schedule) -> Callable[[], np.ndarray]:
    """Return a function that draws the next seeded batch of excerpts, as tokens [batch, length + 1]."""
    excerpts = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), schedule.length + 1)
    generator = np.random.default_rng(0)
    return lambda: excerpts[generator.integers(len(excerpts), size=schedule.batch)].astype(np.int32)


def _compile_backward_kernels(model: Model, tokens: int) -> None:
    """Run the experts' backward pass once, so that Triton compiles it while XLA compiles the step."""
    x = np.zeros((tokens, model.config.hidden_size), model.dtype)
    ids = np.tile(np.arange(model.config.top_k, dtype=np.int32), (tokens, 1))

    def total(x: jax.Array, experts: bridge.Experts) -> jax.Array:
        return bridge.moe(x, ids, np.ones(ids.shape, np.float32), experts).sum()

    jax.block_until_ready(jax.jit(jax.grad(total, (0, 1)))(x, model.blocks[0].moe.expert_arrays))
