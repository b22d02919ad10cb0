"""Which options of fairseq's four commands work with our tasks, and why the others are rejected.

Every fairseq command accepts far more options than it reads. Options are named here as in the parsed `Namespace`.
"""

from collections.abc import Mapping
from enum import StrEnum
from importlib.util import find_spec
from typing import Any

from mmnmt.errors import UserError, format_flag


class Command(StrEnum):
    TRAIN = "fairseq-train"
    GENERATE = "fairseq-generate"
    INTERACTIVE = "fairseq-interactive"
    VALIDATE = "fairseq-validate"


_COMMON = """
    help user_dir task criterion cpu seed no_progress_bar log_format log_interval max_tokens
    bf16 memory_efficient_bf16 fp16 memory_efficient_fp16 amp precision data source_lang target_lang
"""
_TRAINING = """
    arch log_file tensorboard_logdir wandb_project aim_repo aim_run_hash azureml_logging empty_cache_freq
    fp16_init_scale fp16_scale_window fp16_scale_tolerance min_loss_scale threshold_loss_scale
    amp_init_scale amp_scale_window
    num_workers data_buffer_size train_subset max_tokens_valid disable_validation
    validate_interval validate_interval_updates validate_after_updates fixed_validation_seed
    distributed_world_size distributed_rank distributed_backend distributed_init_method distributed_port
    distributed_no_spawn zero_sharding heartbeat_timeout
    max_epoch max_update stop_time_hours stop_min_lr clip_norm update_freq label_smoothing
    save_dir restore_file continue_once finetune_from_model optimizer_overrides checkpoint_suffix
    reset_dataloader reset_lr_scheduler reset_meters reset_optimizer
    save_interval save_interval_updates no_save no_epoch_checkpoints no_save_optimizer_state
    keep_interval_updates keep_interval_updates_pattern keep_last_epochs keep_best_checkpoints
    best_checkpoint_metric maximize_best_checkpoint_metric patience
    store_ema ema_decay ema_start_update ema_seed_model ema_update_freq ema_fp32
"""
_OPTIMIZERS = """
    optimizer lr weight_decay adam_betas adam_eps muon_momentum adamw_lr_scale use_old_adam momentum
    adafactor_eps clip_threshold decay_rate beta1 scale_parameter adadelta_rho adadelta_eps
    adamax_betas adamax_eps no_bias_correction lamb_betas lamb_eps
"""
_SCHEDULERS = """
    lr_scheduler warmup_updates warmup_init_lr force_anneal lr_shrink end_learning_rate power total_num_update
    min_lr max_lr t_mult lr_period_updates shrink_min lr_threshold lr_patience lr_deacy_period lr_decay
    warmup_steps hold_steps decay_steps phase_ratio init_lr_scale final_lr_scale epoch2lr update2lr
"""
_EVALUATION = "path model_overrides batch_size"
_DECODING = """
    beam nbest max_len_a max_len_b min_len unnormalized lenpen no_repeat_ngram_size temperature
    sampling sampling_topk sampling_topp diverse_beam_groups diverse_beam_strength diversity_rate
"""
_GENERATION = """
    directions features gen_subset num_shards shard_id prefix_size quiet results_path
    scoring sacrebleu sacrebleu_tokenizer sacrebleu_lowercase sacrebleu_char_level
    wer_tokenizer wer_remove_punct wer_char_level wer_lowercase bert_score_lang
"""
_VALIDATION = """
    directions features objectives backtranslation_languages old_share
    valid_subset valid_directions valid_sentences no_valid_scores device_id
"""

# fairseq-train also supports all of the task's and the model's own options.
SUPPORTED_OPTIONS = {
    Command.TRAIN: frozenset(f"{_COMMON} {_TRAINING} {_VALIDATION} {_OPTIMIZERS} {_SCHEDULERS}".split()),
    Command.GENERATE: frozenset(f"{_COMMON} {_EVALUATION} {_DECODING} {_GENERATION}".split()),
    Command.INTERACTIVE: frozenset(f"{_COMMON} {_EVALUATION} {_DECODING} buffer_size input constraints".split()),
    Command.VALIDATE: frozenset(f"{_COMMON} {_EVALUATION} {_VALIDATION}".split()),
}


def _map_to_reasons(options_by_reason: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in options_by_reason.items() for name in names.split()}


# Accepted by every command, so that existing scripts run: each selects among equivalent mechanisms, or asks for what
# happens anyway.
REDUNDANT_OPTIONS = _map_to_reasons(
    {
        "gradients and statistics are reduced in one all-reduce per update": """
            ddp_backend find_unused_parameters bucket_cap_mb gradient_as_bucket_view broadcast_buffers fast_stat_sync
            all_gather_list_size""",
        "weights and gradients are fp32": "fp16_no_flatten_grads on_cpu_convert_precision",
        "every rank maps the checkpoint": "load_checkpoint_on_all_dp_ranks",
        "the data directory has one format": "dataset_impl ignore_unused_valid_subsets",
        "no sentence is too long for the model": "skip_invalid_size_inputs_valid_test",
        "batches are packed": "required_batch_size_multiple required_seq_len_multiple",
        "every update is complete and sampled anew": """
            skip_remainder_batch update_epoch_batch_itr update_ordered_indices_seed fix_batches_to_gpus""",
        "held-out batches are read synchronously": "num_workers data_buffer_size",
        "the output is detokenized text without <unk>": "post_process unkpen",
        "the decoder shares the encoder output among the beams itself": "no_beamable_mm",
    }
)

_SAVE_MEMORY = "use --zero-sharding os and --checkpoint-activations to save memory"

# The reason for an option that the command does not support. Without an entry, the error names the commands that do.
REJECTED_OPTIONS = _map_to_reasons(
    {
        "only CPUs and CUDA devices are supported": "tpu",
        _SAVE_MEMORY: """
            model_parallel_size pipeline_model_parallel pipeline_balance pipeline_devices pipeline_chunks
            pipeline_encoder_balance pipeline_encoder_devices pipeline_decoder_balance pipeline_decoder_devices
            pipeline_checkpoint no_reshard_after_forward fp32_reduce_scatter cpu_offload use_sharded_state
            not_fsdp_flatten_parameters checkpoint_shard_count fp16_adam_stats""",
        "all ranks reduce their fp32 gradients in every update": """
            use_bmuf ddp_comm_hook slowmo_momentum slowmo_base_algorithm localsgd_frequency""",
        "the launcher or --distributed-world-size sets the process count": "distributed_num_procs nprocs_per_node",
        "it runs in one process; fairseq-generate can be split with --num-shards and --shard-id": """
            distributed_world_size distributed_rank""",
        "it leaves checkpoint_last.pt stale": "write_checkpoints_asynchronously",
        "a run resumes from checkpoint_last.pt": "no_last_checkpoints",
        "an update that overflows is repeated until the loss scale reaches --min-loss-scale": "amp_batch_retries",
        "`mmnmt translate --compute-type int8` quantizes a trained model": "quantization_config_path",
        "run the command under a profiler such as nsys": "profile",
        "only fairseq-hydra-train reads it": "reset_logging suppress_crashes",
        "the data is memory-mapped": "use_plasma_view plasma_path",
        "batches are sized in tokens; use --max-tokens": "batch_size",
        "batches are sized in tokens; use --max-tokens-valid in training": "batch_size_valid",
        "use --valid-sentences to limit validation": "max_valid_steps",
        "list the splits in --valid-subset": "combine_valid_subsets",
        "use --initial-temperature to start with the high-resource directions": "curriculum",
        "every micro-batch already holds all lengths": "grouped_shuffling",
        "the loss is always a mean over tokens": "sentence_avg",
        "validation reports BLEU and chrF instead": "report_accuracy",
        "the target has no prefix, because the language tag is on the source": "ignore_prefix_size",
        "fairseq cannot combine it with a scheduler; --lr-scheduler inverse_sqrt has the same shape": """
            relative_step warmup_init""",
        "the model tokenizes and detokenizes raw text itself": "bpe tokenizer",
        "use fairseq-validate for the loss": "score_reference",
        "the model does not return attention weights": "print_alignment",
        "the model never generates <unk>": "replace_unk",
        "the source length includes the language tag; use --min-len and --max-len-b": "match_source_len",
        "the decoder runs without dropout": "retain_dropout retain_dropout_modules",
        "fairseq's language models cannot read this vocabulary": "lm_path lm_weight",
        "it is for non-autoregressive models": """
            print_step iter_decode_eos_penalty iter_decode_max_iter iter_decode_force_max_iter iter_decode_with_beam
            iter_decode_with_external_reranker retain_iter_history decoding_format""",
        "it is for speech models": "beam_mt max_len_a_mt max_len_b_mt lenpen_mt eos_token",
        "fairseq never uses its value": "no_early_stop no_seed_provided anneal_eps debug_param_names pad eos unk",
    }
)

REJECTED_VALUES = {
    ("ddp_backend", "fully_sharded"): _SAVE_MEMORY,
    ("ddp_backend", "slowmo"): REJECTED_OPTIONS["use_bmuf"],
    ("optimizer", "cpu_adam"): _SAVE_MEMORY,
    ("optimizer", "composite"): "it can be configured only through hydra",
    ("lr_scheduler", "pass_through"): "it requires --optimizer composite",
}
SUPPORTED_CRITERIA = ("mmnmt", "label_smoothed_cross_entropy", "cross_entropy")  # all run as `FusedCriterion`

# An option that fairseq ignores, or rejects with a traceback, unless the other one is set too.
REQUIRED_OPTIONS = _map_to_reasons(
    {
        "store_ema": "ema_decay ema_start_update ema_seed_model ema_update_freq ema_fp32",
        "aim_repo": "aim_run_hash",
        "sampling": "sampling_topk sampling_topp",
        "diverse_beam_groups": "diverse_beam_strength",
    }
)

# The package that an option, or one of its values, needs. Without a logger's package, fairseq warns and logs nothing.
REQUIRED_PACKAGES: dict[str | tuple[str, str], str] = {
    "wandb_project": "wandb",
    "aim_repo": "aim",
    "azureml_logging": "azureml",
    ("optimizer", "lamb"): "apex",
    ("scoring", "wer"): "editdistance",
    ("scoring", "meteor"): "nltk",
    ("scoring", "bert_score"): "bert_score",
}


def get_rejection_reason(command: Command, name: str) -> str | None:
    """Return why `command` rejects the option `name`, or None if it accepts it."""
    if name in SUPPORTED_OPTIONS[command] or name in REDUNDANT_OPTIONS:
        return None
    if name in REJECTED_OPTIONS:
        return REJECTED_OPTIONS[name]
    if other_commands := [other for other in Command if name in SUPPORTED_OPTIONS[other]]:
        return f"it has no effect there, only in {' and '.join(other_commands)}"
    return None if command == Command.TRAIN else f"it has no effect there, only in {Command.TRAIN}"


def check_options(command: Command, options: Mapping[str, Any]) -> None:
    """Raise `UserError` for the first of `options` (name -> non-default value) that cannot take effect in `command`."""
    for name, value in options.items():
        flag, choice = format_flag(name), (name, str(value))
        if reason := get_rejection_reason(command, name):
            raise UserError(f"{flag} is not supported by {command} --task mmnmt: {reason}")
        if reason := REJECTED_VALUES.get(choice):
            raise UserError(f"{flag} {value} is not supported: {reason}")
        if name == "criterion" and value not in SUPPORTED_CRITERIA:
            raise UserError(f"{flag} {value} is not supported; choose from: {', '.join(SUPPORTED_CRITERIA)}")
        if name in REQUIRED_OPTIONS and REQUIRED_OPTIONS[name] not in options:
            raise UserError(f"{flag} has no effect without {format_flag(REQUIRED_OPTIONS[name])}")
        if (package := REQUIRED_PACKAGES.get(name, REQUIRED_PACKAGES.get(choice))) and not find_spec(package):
            raise UserError(f"{flag} {value} requires the Python package {package}, which is not installed")
