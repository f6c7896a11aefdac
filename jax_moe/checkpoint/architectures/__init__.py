"""The families of checkpoints. To add one, subclass `Architecture` and enter it in the table."""

from jax_moe.checkpoint.architectures import gpt_oss, granite, original
from jax_moe.checkpoint.architectures.base import Architecture
from jax_moe.checkpoint.config_file import ConfigFile

ARCHITECTURES: dict[str, type[Architecture]] = {
    gpt_oss.MODEL_TYPE: gpt_oss.GptOss,
    granite.MODEL_TYPE: granite.Granite,
}


def architecture_of(config_file: ConfigFile) -> Architecture:
    quantization = config_file.section("quantization_config").values
    method = quantization.get("quant_method")
    if quantization and method != "mxfp4":
        config_file.refuse(f"quantisation {method!r} is not supported, only mxfp4 or none")

    if not config_file.has("model_type") and "rope_ntk_beta" in config_file.values:
        return original.OriginalGptOss(config_file)

    model_type = config_file.get("model_type", kind=str)
    if model_type not in ARCHITECTURES:
        config_file.refuse(f"architecture {model_type!r} is not supported, only {' and '.join(ARCHITECTURES)}")
    return ARCHITECTURES[model_type](config_file)
