"""The JSON that describes training runs and checkpoints to the SDK."""

from collections.abc import Sequence
from datetime import datetime

from jax_moe.textfile import JsonObject
from jax_moe.tinker.checkpoints import Record, RunInfo
from jax_moe.tinker.sizes import TARGET_OF_FLAG


def model_info(run: RunInfo, architecture: str) -> JsonObject:
    model_data = {"arch": architecture, "model_name": run.base_model, "tokenizer_id": run.base_model}
    return _adapter(run) | {"model_id": run.id, "model_name": run.base_model, "model_data": model_data}


def weights_info(run: RunInfo) -> JsonObject:
    return _adapter(run) | {flag: target in run.shape.targets for flag, target in TARGET_OF_FLAG.items()}


def training_run(run: RunInfo, saved: Sequence[Record], last_request_time: datetime) -> JsonObject:
    latest = {record.kind: checkpoint(record) for record in saved}
    return _adapter(run) | {
        "training_run_id": run.id,
        "model_owner": "jax-moe",
        "user_metadata": run.user_metadata,
        "last_request_time": last_request_time,
        "last_checkpoint": latest.get("weights"),
        "last_sampler_checkpoint": latest.get("sampler_weights"),
    }


def checkpoint(record: Record) -> JsonObject:
    return {
        "checkpoint_id": f"{record.kind}/{record.name}",
        "checkpoint_type": "training" if record.kind == "weights" else "sampler",
        "tinker_path": record.path,
        "base_model": record.run.base_model,
        "time": record.time,
        "expires_at": record.expires_at,
        "user_metadata": record.user_metadata,
    }


def _adapter(run: RunInfo) -> JsonObject:
    return {"base_model": run.base_model, "is_lora": True, "lora_rank": run.shape.rank}
