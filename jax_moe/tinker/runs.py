"""A training run: one client's trainer, and the checkpoints that it saves and starts from."""

import logging
from datetime import UTC, datetime, timedelta
from pathlib import Path

from jax_moe.checkpoint import saving
from jax_moe.checkpoint.formats import orbax
from jax_moe.model import lora
from jax_moe.tinker.checkpoints import Checkpoint, Checkpoints, Kind, Record, RunInfo
from jax_moe.tinker.trainer import Trainer
from jax_moe.tinker.weights import SamplerWeights
from jax_moe.validation import check_integer

logger = logging.getLogger(__name__)

_DAY = 24 * 3600
_AUTOSAVE = "jax-moe-autosave"
_AUTOSAVE_SECONDS = 7 * _DAY


class Run:
    def __init__(self, info: RunInfo, trainer: Trainer, checkpoints: Checkpoints) -> None:
        self.info = info
        self.inflight: SamplerWeights | None = None  # What its inflight sampling clients sample from.
        self._trainer: Trainer | None = trainer
        self._checkpoints = checkpoints
        self._saved_steps = 0
        self._why_closed = ""

    @property
    def is_open(self) -> bool:
        return self._trainer is not None

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise ValueError(f"this training client was closed, because {self._why_closed}")
        return self._trainer

    def restore(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        tensors = orbax.OrbaxTensors(checkpoint.folder)
        self.trainer.restore(tensors.read_floats, checkpoint.record.steps if with_optimizer else None)
        self._saved_steps = self.trainer.steps

    def save_state(
        self, name: str, ttl_seconds: int | None, user_metadata: dict[str, str] | None, overwrite: bool
    ) -> Checkpoint:
        record = self._record("weights", name, ttl_seconds, user_metadata)
        checkpoint = self._checkpoints.save(
            record, lambda folder: orbax.write_shard(folder, "state", self.trainer.tensors()), overwrite
        )
        self._saved_steps = self.trainer.steps
        return checkpoint

    def save_for_sampler(self, name: str, ttl_seconds: int | None, user_metadata: dict[str, str] | None) -> Checkpoint:
        def write(folder: Path) -> None:
            model = self.trainer.model
            saving.write_adapter(folder, model, lora.adapters_of(model), whole=[], base=model.base)

        return self._checkpoints.save(self._record("sampler_weights", name, ttl_seconds, user_metadata), write)

    def close(self, reason: str) -> None:
        """Free the device's memory, and keep any steps that the client has not saved for a week."""
        if not self.is_open:
            return
        if self.trainer.steps != self._saved_steps:
            path = self.save_state(_AUTOSAVE, _AUTOSAVE_SECONDS, None, overwrite=True).record.path
            reason += f"; its state is in {path}"
        self.trainer.move_snapshot_to_host()
        self._trainer = None
        self._why_closed = reason
        logger.info("Closed %s, because %s", self.info.id, reason)

    def _record(self, kind: Kind, name: str, ttl_seconds: int | None, user_metadata: dict[str, str] | None) -> Record:
        now = datetime.now(UTC)
        if ttl_seconds is not None:
            check_integer("ttl_seconds", ttl_seconds, 1, 3660 * _DAY)
        return Record(
            run=self.info,
            kind=kind,
            name=name,
            steps=self.trainer.steps,
            time=now,
            expires_at=now + timedelta(seconds=ttl_seconds) if ttl_seconds else None,
            user_metadata=user_metadata,
        )
