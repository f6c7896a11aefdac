"""What becomes of vLLM's arguments, whether they come as keywords of `LLM` or as flags of `serve`.

An argument that cannot change an answer is accepted. Any other is renamed to ours, or refused unless its value asks for
what we do anyway. The names are those of vLLM 0.36, with a few that older launch lines have.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jax_moe.textfile import parse_object, read_text

logger = logging.getLogger(__name__)


class Rule(NamedTuple):
    """How one of vLLM's arguments is given, and which of its values are accepted."""

    is_switch: bool = False  # As a flag, it takes no value.
    is_list: bool = False  # As a flag, it takes several.
    accepted: tuple[object, ...] | None = None  # The values that ask for nothing which we lack. None accepts all.
    harmless_keys: frozenset[str] = frozenset()  # A dict that has no other keys is accepted too.
    advice: str = ""


class Checkpoint(Protocol):
    @property
    def folder(self) -> Path: ...

    @property
    def claims_packed(self) -> bool: ...


def _without_effect(values: str = "", switches: str = "", lists: str = "") -> dict[str, Rule]:
    """Return rules that accept the named arguments with any value. Each string holds names, separated by spaces."""
    return (
        dict.fromkeys(values.split(), Rule())
        | dict.fromkeys(switches.split(), Rule(is_switch=True))
        | dict.fromkeys(lists.split(), Rule(is_list=True))
    )


def _lacking(advice: str, values: str = "", switches: str = "", lists: str = "", **accepted: Any) -> dict[str, Rule]:
    """Return rules that refuse the named arguments. Each keyword names one more, with its accepted values."""
    rules = {
        name: rule._replace(accepted=(False,) if rule.is_switch else (), advice=advice)
        for name, rule in _without_effect(values, switches, lists).items()
    }
    return rules | {name: Rule(accepted=each, advice=advice) for name, each in accepted.items()}


def _config(advice: str, *harmless_keys: str) -> Rule:
    return Rule(accepted=(), harmless_keys=frozenset(harmless_keys), advice=advice)


RULES: dict[str, Rule] = {
    # Kernels and compilation.
    **_without_effect(
        """attention_backend compilation_config ir_op_priority jit_monitor_mode kernel_config
        linear_backend max_cudagraph_capture_size max_seq_len_to_capture moe_backend optimization_level
        performance_mode sparse_indexer_topk_backend""",
        switches="disable_cascade_attn enable_flashinfer_autotune jit_monitor_verbose monokernel use_fp64_gumbel",
        lists="cuda_graph_sizes cudagraph_capture_sizes",
    ),
    # Scheduling, and the cache's bookkeeping.
    **_without_effect(
        """async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
        kv_offloading_backend kv_offloading_size long_prefill_token_threshold max_async_kv_loads_per_step
        max_num_active_seqs max_num_inflight_kv_loads max_num_scheduled_tokens prefill_hold_max_wait
        prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo
        prefix_match_unit sleep_mode_backend stream_interval swap_space watermark""",
        switches="""async_scheduling disable_hybrid_kv_cache_manager enable_chunked_prefill enable_cumem_allocator
        enable_extensible_kv_cache enable_nccl_comm_suspend enable_prefill_hold enable_sleep_mode
        kv_sharing_fast_prefill long_prefill_token_threshold_adaptive scheduler_reserve_full_isl
        sleep_mode_offload_cudagraph swa_bounded_replay""",
        lists="sleep_preserve_parameter_names",
    ),
    # How ranks start and talk.
    **_without_effect(
        """all2all_timeout_seconds api_server_count cp_kv_cache_interleave_size cpu_distributed_timeout_seconds
        data_parallel_address data_parallel_backend data_parallel_coordinator_startup_timeout_seconds
        data_parallel_rpc_port data_parallel_supervisor_port dbo_decode_token_threshold dbo_prefill_token_threshold
        dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size decode_context_parallel_size
        distributed_executor_backend distributed_timeout_seconds dp_supervisor_probe_failure_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval elastic_ep_max_dp_size
        eplb_config expert_placement_strategy master_addr master_port pp_microbatch_min_tokens ubatch_size""",
        switches="""dcp_q_replicate disable_custom_all_reduce disable_nccl_for_dp_synchronization
        enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter enable_eplb enable_expert_parallel
        enable_hc_sp enable_shm_tensor_arena numa_bind ray_workers_use_nsight""",
        lists="numa_bind_cpus numa_bind_nodes",
    ),
    # Loading. No code from a checkpoint ever runs.
    **_without_effect(
        """code_revision max_parallel_loading_workers model_loader_extra_config pt_load_map_location
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads""",
        switches="""allow_deprecated_quantization release_weight_page_cache shuffle_safetensors_files
        trust_remote_code use_tqdm_on_load""",
        lists="ignore_patterns",
    ),
    # Adapters' memory and kernels.
    **_without_effect(
        "lora_split_k_reduction max_cpu_loras max_expert_lora_rank max_lora_cls_labels",
        switches="enable_mixed_moe_lora_format fully_sharded_loras specialize_active_lora",
    ),
    # Logs, traces and further metrics.
    **_without_effect(
        """custom_histogram_buckets disable_access_log_for_endpoints kv_cache_metrics_sample log_level logging_config
        max_log_len otlp_traces_endpoint profiler_config show_hidden_metrics_for_version uvicorn_log_level
        watchdog_config""",
        switches="""aggregate_engine_logging cudagraph_metrics disable_log_stats disable_uvicorn_access_log
        enable_layerwise_nvtx_tracing enable_log_deltas enable_log_outputs enable_log_requests
        enable_logging_iteration_details enable_mfu_metrics enable_server_load_tracking fail_on_environ_validation
        kv_cache_metrics log_error_stack""",
        lists="collect_detailed_traces",
    ),
    # The HTTP server. Tool calls are always parsed, and cached tokens always counted.
    **_without_effect(
        """endpoint_plugin_stop_timeout fingerprint_mode fingerprint_value guided_decoding_backend h11_max_header_count
        h11_max_incomplete_event_size renderer_num_workers shutdown_timeout sse_keep_alive_interval""",
        switches="""disable_fastapi_docs enable_auto_tool_choice enable_offline_docs enable_prompt_tokens_details
        enable_request_id_headers enable_tokenizer_info_endpoint exclude_tools_when_tool_choice_none""",
    ),
    # These concern only other families of models.
    **_without_effect(
        """allowed_local_media_path cohere_format encoder_cache_size gdn_prefill_backend kda_decode_backend
        kda_prefill_backend limit_mm_per_prompt mamba_backend mamba_block_size mamba_cache_dtype
        mamba_cache_philox_rounds mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm media_io_kwargs
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_processor_kwargs
        mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc mm_tensor_refs_config
        replayssm_buffer_len video_pruning_method video_pruning_rate""",
        switches="""cohere_is_reasoning_model disable_chunked_mm_input enable_flash_late_interaction
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_mm_embeds
        enable_tower_connector_lora interleave_mm_strings language_model_only mm_device_do_normalize
        mm_encoder_fp8_scale_save_every_wrap skip_mm_profiling trust_request_mm_kwargs use_replayssm""",
        lists="allowed_media_domains",
    ),
    # The model.
    **_lacking("every layer's cache has the same dtype", lists="kv_cache_dtype_skip_layers"),
    **_lacking("weights are used as they are stored", "quantization_config", quantization=("mxfp4", "gpt_oss_mxfp4")),
    **_lacking(
        "the weights are read from the checkpoint's own files",
        "model_share_config weight_transfer_config",
        switches="checkpoint_prepare_on_startup",
        load_format=("auto", "safetensors", "hf", "fastsafetensors", "instanttensor", "runai_streamer"),
        config_format=("auto", "hf"),
    ),
    **_lacking(
        "change the checkpoint's config.json",
        "hf_config_path hf_overrides model_class_overrides",
        switches="disable_sliding_window",
        model_impl=("auto", "vllm"),
    ),
    **_lacking(
        "the tokenizer is the checkpoint's tokenizer.json",
        "tokenizer tokenizer_revision",
        switches="skip_tokenizer_init tokens_only",
        tokenizer_mode=("auto", "hf"),
    ),
    **_lacking(
        "jax-moe only generates text, from text or tokens",
        "default_mm_loras diffusion_config engram_config pooler_config",
        switches="enable_prompt_embeds mm_encoder_only",
        runner=("auto", "generate"),
        task=("auto", "generate"),
        convert=("auto", "none"),
    ),
    **_lacking(
        "the weights must fit the GPUs",
        lists="cpu_offload_params offload_params",
        cpu_offload_gb=(0,),
        offload_backend=("auto",),
        offload_group_size=(0,),
        offload_num_in_group=(1,),
        offload_prefetch_step=(1,),
    ),
    **_lacking(
        "an adapter is applied whole, in the model's dtype",
        switches="enable_lora_embedding_modules enable_moe_shared_loras",
        lists="lora_target_modules",
        lora_dtype=("auto",),
    ),
    **_lacking(
        "no plugin can be loaded",
        "additional_config io_processor_plugin middleware reasoning_parser_plugin scheduler_cls tool_parser_plugin",
        lists="logits_processors",
        worker_cls=("auto",),
        worker_extension_cls=("",),
    ),
    "attention_config": _config("of its keys, only a choice of kernel is accepted", "backend", "flash_attn_version"),
    # Sampling and replies.
    **_lacking(
        "give it with each request",
        "default_chat_template_kwargs override_generation_config",
        switches="enable_force_include_usage return_tokens_as_token_ids",
        generation_config=("auto", "vllm"),
    ),
    **_lacking("give a logit_bias with each request", lists="masked_token_ids"),
    **_lacking("a request may ask for up to 20 logprobs", max_logprobs=(20,)),
    **_lacking("mark each tool as strict", tool_strict_level=("auto",)),
    **_lacking("offer a function, and run it in your client", "tool_server"),
    **_lacking("a template gets each content as a string", chat_template_content_format=("auto", "string")),
    **_lacking("start the server with --chat-template", switches="trust_request_chat_template"),
    **_lacking(
        "replies cannot be changed or extended in that way",
        "aux_output_config reasoning_config reasoning_effort_map watermark_config",
        switches="enable_per_request_metrics enable_return_routed_experts enable_trace_replay return_sampling_mask",
        anthropic_disabled_thinking_effort=("auto",),
        per_request_spec_decode_metrics=("none",),
        response_role=("assistant",),
    ),
    "structured_outputs_config": _config("put x-guidance in the schema", "backend", "reasoning_parser"),
    # Limits.
    **_lacking("give kv_cache_memory_bytes", "num_gpu_blocks_override"),
    **_lacking("requests are served in the order of their arrival", scheduling_policy=("fcfs",)),
    **_lacking(
        "use --max-queued-requests and --request-memory-bytes",
        "max_num_queued_reqs max_num_queued_tokens max_tokenize_tokens",
    ),
    # Several GPUs.
    **_lacking(
        "for several GPUs, use data and expert parallelism",
        pipeline_parallel_size=(1,),
        prefill_context_parallel_size=(1,),
    ),
    **_lacking(
        "on several hosts, run the command once for each GPU, with --coordinator-address and --process-id",
        "data_parallel_rank data_parallel_size_local headless_client_handshake_address",
        switches="data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb headless",
        data_parallel_start_rank=(0,),
        nnodes=(1,),
        node_rank=(0,),
    ),
    **_lacking(
        "a job keeps its ranks, and ends when one dies",
        "fault_tolerance_config",
        switches="enable_elastic_ep enable_fault_tolerance",
    ),
    **_lacking(
        "the cache stays inside the server",
        "ec_events_config ec_manager_config ec_transfer_config kv_events_config kv_transfer_config",
        switches="enable_prompt_token_ids enable_scale_out",
    ),
    **_lacking("set CUDA_VISIBLE_DEVICES", "device_ids"),
    # The network.
    **_lacking(
        "the server speaks plain HTTP on a TCP port, so put a proxy in front",
        "grpc_port root_path ssl_ca_certs ssl_certfile ssl_ciphers ssl_keyfile uds",
        switches="allow_credentials enable_ssl_refresh grpc",
        allowed_headers=(["*"],),
        allowed_methods=(["*"],),
        ssl_cert_reqs=(0,),
    ),
    # These rules are for `LLM`. `serve` has flags of its own for them.
    **_without_effect("all2all_backend served_model_name"),
    **_lacking("set HF_HUB_CACHE", "download_dir"),
    **_lacking("set HF_TOKEN", hf_token=(True,)),
    **_lacking("the model's own format says where its reasoning is", reasoning_parser=("openai_gptoss",)),
    **_lacking(
        "for several GPUs, give the mesh of jax_moe.distributed", data_parallel_size=(1,), tensor_parallel_size=(1,)
    ),
}

RENAMED = {"kv_cache_memory_bytes": "kv_cache_bytes", "device_memory_utilization": "gpu_memory_utilization"}
SPECULATIVE_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}

# The keys of generation_config.json from which vLLM takes a request's defaults, with our own defaults.
_SAMPLING_DEFAULTS = {
    "frequency_penalty": 0,
    "max_new_tokens": None,
    "min_p": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
}
_MAX_CONFIG_BYTES = 1 << 20

Spelling = Callable[[str], str]  # How the user writes an argument's name.


def translate(
    arguments: Mapping[str, Any],
    ours: Collection[str],
    checkpoint: Callable[[], Checkpoint] | None,
    spell: Spelling = str,
) -> dict[str, Any]:
    """Return the arguments that are `ours`, or stand for one of ours. Refuse any other that asks for what we lack.

    `checkpoint` is called only if an argument depends on it. It is None for a model that is loaded already.
    """
    own = {name: value for name, value in arguments.items() if name in ours}
    if own.get("max_model_len") in (-1, "auto"):
        own["max_model_len"] = None

    for name, value in arguments.items():
        if name in ours or name in SPECULATIVE_KEYS:
            continue
        if name in RENAMED:
            _set_once(own, RENAMED[name], value, name, spell)
        elif name in RULES:
            _check(RULES[name], spell(name), value)
        else:
            raise TypeError(f"LLM has no argument {name!r}: leave it out")

    given = [name for name in SPECULATIVE_KEYS if arguments.get(name) is not None]
    if given:
        config = {SPECULATIVE_KEYS[name]: arguments[name] for name in given}
        _set_once(own, "speculative_config", config, given[0], spell)

    if arguments.get("quantization"):
        _check_is_packed(checkpoint, spell("quantization"))
    if arguments.get("generation_config") == "auto":
        _check_has_our_defaults(checkpoint, spell("generation_config"))
    return own


def without_effect(arguments: Collection[str]) -> list[str]:
    """Return the names of the arguments that are accepted with any value, and then ignored."""
    return [name for name in arguments if name in RULES and RULES[name].accepted is None]


def log_without_effect(names: Collection[str]) -> None:
    if names:
        logger.info("These settings of vLLM's have no effect here: %s", ", ".join(names))


def _set_once(own: dict[str, Any], name: str, value: object, given_as: str, spell: Spelling) -> None:
    if value is None:
        return
    if own.get(name) is not None:
        raise ValueError(f"give {spell(given_as)} or {spell(name)}, not both")
    own[name] = value


def _check(rule: Rule, name: str, value: object) -> None:
    if rule.accepted is None or value in (None, "", [], *rule.accepted):
        return
    if isinstance(value, Mapping) and value.keys() <= rule.harmless_keys:
        return

    if rule.is_switch or not rule.accepted:
        raise ValueError(f"{name} is not supported: {rule.advice}")
    raise ValueError(f"{name} must be {' or '.join(map(repr, rule.accepted))}, not {value!r:.80}: {rule.advice}")


def _open(checkpoint: Callable[[], Checkpoint] | None, name: str) -> Checkpoint:
    if checkpoint is None:
        raise ValueError(f"{name} concerns a checkpoint, and this model is loaded already: leave it out")
    return checkpoint()


def _check_is_packed(checkpoint: Callable[[], Checkpoint] | None, name: str) -> None:
    if not _open(checkpoint, name).claims_packed:
        raise ValueError(f"{name} asks for MXFP4, which this checkpoint is not: weights are used as they are stored")


def _check_has_our_defaults(checkpoint: Callable[[], Checkpoint] | None, name: str) -> None:
    path = _open(checkpoint, name).folder / "generation_config.json"
    settings = parse_object(read_text(path, _MAX_CONFIG_BYTES), path) if path.is_file() else {}
    if others := [key for key, usual in _SAMPLING_DEFAULTS.items() if settings.get(key) not in (None, usual)]:
        raise ValueError(
            f"{name} must be 'vllm' for this checkpoint, whose generation_config.json sets {', '.join(others)}: "
            "give those with each request"
        )
