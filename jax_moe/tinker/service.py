"""Carries out the SDK's calls. A method that uses the device or the disk must run on the worker's thread."""

import hashlib
import logging
import secrets
from concurrent.futures import Future

from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from jax_moe.checkpoint import reader
from jax_moe.engine.options import EngineOptions
from jax_moe.frontend.completion import Completion
from jax_moe.model import Model, lora
from jax_moe.textfile import JsonObject
from jax_moe.tinker import sizes
from jax_moe.tinker.checkpoints import Checkpoint, Checkpoints, Kind, RunInfo
from jax_moe.tinker.clients import Clients, SamplingClient
from jax_moe.tinker.runs import Run
from jax_moe.tinker.sampler import Sampler
from jax_moe.tinker.sizes import NO_ADAPTER, TARGET_OF_FLAG, AdapterShape
from jax_moe.tinker.trainer import Trainer
from jax_moe.tinker.weights import RecentWeights, SamplerWeights
from jax_moe.tinker.wire import sampling, training
from jax_moe.validation import check_integer

logger = logging.getLogger(__name__)

# A script that ends or crashes does not say so, but its heartbeats, one every ten seconds, stop.
SILENT_SECONDS = 3600
SILENT_SECONDS_IF_FULL = 60
_SAVED_BY = {"weights": "save_state", "sampler_weights": "save_weights_for_sampler"}


class Service:
    def __init__(self, model: Model, name: str, options: EngineOptions, checkpoints: Checkpoints) -> None:
        if lora.adapters_of(model):
            raise ValueError(f"{name} has an adapter already, and the server needs a base model")
        self.model = model
        self.name = name
        self._base_digest = _digest_of(model)
        self.checkpoints = checkpoints
        self.sampler = Sampler(model, options)
        self.recent_weights = RecentWeights()
        self.clients = Clients()

    # These are quick, and any thread may call them.

    def run_info(self, model_id: str) -> RunInfo:
        """Describe a run, even one from before a restart."""
        saved = self.checkpoints.of_run(model_id)
        return saved[0].run if saved else self.clients.run(model_id).info

    def create_sampling_client(self, request: types.CreateSamplingSessionRequest) -> str:
        self.clients.session(request.session_id)
        self._check_base(request.base_model)
        weights = SamplerWeights(NO_ADAPTER)
        if request.model_path:
            checkpoint = self._checkpoint(request.model_path, "sampler_weights")
            self.sampler.check_shape(checkpoint.record.run.shape)
            weights = self.recent_weights.of_checkpoint(checkpoint)
        return self.clients.add_sampling_client(SamplingClient(weights, request.model_path))

    def _check_base(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ValueError(f"this server has the model {self.name!r}, not {name!r:.200}")

    def _checkpoint(self, path: str, kind: Kind) -> Checkpoint:
        checkpoint = self.checkpoints.find(path)
        if checkpoint.record.kind != kind:
            raise ValueError(f"{path} is from {_SAVED_BY[checkpoint.record.kind]}, but this needs {_SAVED_BY[kind]}")
        if (base := checkpoint.record.run.base_model) != self.name:
            raise ValueError(f"{path} was trained on {base!r}, but this server has the model {self.name!r}")
        if checkpoint.record.run.base_digest != self._base_digest:
            raise ValueError(f"{path} was trained on other weights than the server has now under the name {base!r}")
        return checkpoint

    # These run on the worker's thread.

    def create_model(self, request: types.CreateModelRequest) -> JsonObject:
        if (config := request.lora_config) is None:
            raise ValueError("only adapters can be trained, so lora_config is needed")
        check_integer("rank", config.rank, 1, lora.MAX_RANK)
        targets = tuple(target for flag, target in TARGET_OF_FLAG.items() if getattr(config, flag))
        seed = secrets.randbits(32) if config.seed is None else config.seed
        run = self._new_run(request, AdapterShape(config.rank, targets), seed)
        return {"model_id": self._register(run, request.session_id)}

    def load_weights(self, request: types.LoadWeightsRequest) -> JsonObject:
        checkpoint = self._checkpoint(request.path, "weights")
        run = self._new_run(request, checkpoint.record.run.shape, seed=0)
        run.restore(checkpoint, with_optimizer=request.optimizer)
        return {"model_id": self._register(run, request.session_id), "path": request.path}

    def _new_run(
        self, request: types.CreateModelRequest | types.LoadWeightsRequest, shape: AdapterShape, seed: int
    ) -> Run:
        self.clients.session(request.session_id)
        self._check_base(request.base_model)
        if request.optimizer_config and request.optimizer_config.type != "adamw":
            raise ValueError(f"the only optimizer is adamw, not {request.optimizer_config.type!r:.80}")
        self.sampler.check_shape(shape)

        self.clients.close_silent_runs(SILENT_SECONDS)
        self.sampler.reset(self.clients.open_shapes())
        try:
            sizes.check_fits(self.model, shape, self.clients.open_shapes())
        except ValueError:
            self.clients.close_silent_runs(SILENT_SECONDS_IF_FULL)
            sizes.check_fits(self.model, shape, self.clients.open_shapes())

        info = RunInfo(model_id_of(request), self.name, self._base_digest, shape, request.user_metadata)
        return Run(info, Trainer(self.model, shape, seed), self.checkpoints)

    def _register(self, run: Run, session_id: str) -> str:
        self.clients.add_run(run, session_id)
        self.sampler.reset(self.clients.open_shapes())
        logger.info("Training %s: rank %d on %s", run.info.id, run.info.shape.rank, ", ".join(run.info.shape.targets))
        return run.info.id

    def forward_backward(self, request: proto.ForwardBackwardRequest) -> proto.ForwardBackwardOutput:
        trainer = self.clients.run(request.model_id).trainer
        batch = training.read_batch(request, self.model.config)
        self.sampler.free_cache()
        return training.write_output(*trainer.forward(batch, backward=not request.forward_only))

    def optim_step(self, request: types.OptimStepRequest) -> JsonObject:
        if not isinstance(request.optim_params, types.AdamParams):
            raise ValueError("the only optimizer is adamw, so optim_step takes AdamParams")
        return {"metrics": self.clients.run(request.model_id).trainer.optim_step(request.optim_params)}

    def save_weights(self, request: types.SaveWeightsRequest) -> JsonObject:
        run = self.clients.run(request.model_id)
        checkpoint = run.save_state(request.path or "", request.ttl_seconds, request.user_metadata, request.overwrite)
        return {"path": checkpoint.record.path}

    def save_weights_for_sampler(self, request: types.SaveWeightsForSamplerRequest) -> JsonObject:
        run = self.clients.run(request.model_id)
        snapshot = run.trainer.snapshot()
        if request.path is not None:
            checkpoint = run.save_for_sampler(request.path, request.ttl_seconds, request.user_metadata)
            self.recent_weights.add(self.recent_weights.of_checkpoint(checkpoint), snapshot)
            return {"path": checkpoint.record.path}

        weights = SamplerWeights(run.info.shape)
        self.clients.session(run.info.id.partition(":")[0]).unnamed_weights.append(weights)
        self.recent_weights.add(weights, snapshot)
        if request.kind == "inflight":
            run.inflight = weights
        client = SamplingClient(run if request.kind == "inflight" else weights)
        return {"sampling_session_id": self.clients.add_sampling_client(client)}

    def start_sampling(self, request: types.SampleRequest, result: Future[list[Completion]]) -> None:
        source = self.clients.sampling_client(request.sampling_session_id).source
        weights = source.inflight if isinstance(source, Run) else source
        assert weights
        self.recent_weights.mark_used(weights)
        self.sampler.start(weights, *sampling.read_request(request), result)

    def finish_session(self, session_id: str, reason: str = "its ServiceClient was closed") -> None:
        if session := self.clients.sessions.get(session_id):
            for run in session.runs:
                run.close(reason)
            for weights in session.unnamed_weights:
                self.recent_weights.forget(weights)
            del self.clients.sessions[session_id]

    def close(self) -> None:
        for session_id in list(self.clients.sessions):
            self.finish_session(session_id, "the server was stopped")


def _digest_of(model: Model) -> str:
    """Return a digest of the base's weights, wherever they are kept. Checkpoints store it, so it must not change."""
    parts = reader.Checkpoint(model.base.name, model.base.revision).weights().samples()
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def model_id_of(request: types.CreateModelRequest | types.LoadWeightsRequest) -> str:
    """Return a new run's id, which must be the one that the SDK works out by itself."""
    return f"{request.session_id}:train:{request.model_seq_id}"
