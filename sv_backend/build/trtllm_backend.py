"""Converts and builds with TensorRT-LLM's own API."""

import math
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from sv_backend.build.backend import Job
from sv_backend.build.native_log import logging_to
from sv_backend.build.progress import stage
from sv_backend.build.trtllm_source import ARCHITECTURES, converter_source
from sv_backend.errors import SetupError
from sv_backend.formats.manifest import Builder, Limits
from sv_backend.models.attention import Geometry
from sv_backend.models.checkpoint import Checkpoint
from sv_backend.runtimes.compiled.libraries import gpu_name, require

_BLOCK = 32
# Members of its QuantAlgo. The cache is never quantised: that can turn paged attention off.
_ALGORITHMS = {"int8": "W8A16", "int4": "W4A16", "int4-awq": "W4A16_AWQ", "fp8": "FP8"}
_CALIBRATED = ("int4-awq", "fp8")
_TILE = 64  # its integer kernels take a layer's inputs in tiles, and AWQ scales one or two
_ROTARY_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")
_DROPPED_BIASES = {"llama": "mlp_bias", "qwen3": "attention_bias"}  # by its converter
_UNFUSED = b"Fall back to unfused MHA"  # the attention plugin's warning


class TrtLlmBackend:
    revision = 1

    def __init__(self) -> None:
        self._llm = require("tensorrt_llm")
        if not torch.cuda.device_count():
            raise SetupError(
                "TensorRT-LLM builds for the GPU that it runs on, and PyTorch finds none; build "
                "on the serving machine, or use --runtime tensorrt with the `rtx` extra."
            )
        self._modeling = import_module("tensorrt_llm.models.modeling_utils")
        self._capability = torch.cuda.get_device_capability(torch.device("cuda:0"))
        gpus = (gpu_name(torch.device("cuda:0")),)
        self.builder = Builder(library="tensorrt_llm", version=self._llm.__version__, gpus=gpus)

    def block_size(self, max_len: int, limits: Limits) -> int:
        return _BLOCK

    def check(self, job: Job) -> None:
        config = job.checkpoint.config
        job.checkpoint.require_whole("The tensorrt-llm runtime", "use --runtime tensorrt")
        if config.model_type not in ARCHITECTURES:
            raise SetupError(
                f"{job.checkpoint} is a {config.model_type}, and the tensorrt-llm runtime takes "
                f"{', '.join(ARCHITECTURES)}; use --runtime tensorrt."
            )
        # Its sliding window is a ring buffer, where a rejected draft would overwrite live keys.
        window = getattr(config, "sliding_window", None)
        if window and window < job.model.max_len:
            raise SetupError(
                f"{job.checkpoint} has a sliding window, which TensorRT-LLM cannot roll back; "
                f"use --max-model-len {window}, or --runtime tensorrt."
            )
        if getattr(config, bias := _DROPPED_BIASES.get(config.model_type, ""), False):
            raise SetupError(
                f"{job.checkpoint} has {bias}, which TensorRT-LLM drops; use --runtime tensorrt."
            )
        if job.checkpoint.rotary_kind not in _ROTARY_KINDS:
            raise SetupError(
                f"{job.checkpoint} has {job.checkpoint.rotary_kind} rotary scaling, which "
                "TensorRT-LLM does not convert; use --runtime tensorrt."
            )
        if job.model.quantization:
            self._check_quantization(job)

    def _check_quantization(self, job: Job) -> None:
        quantization, gpu = job.model.quantization, self.builder.gpus[0]
        option = "--quantization" if job.role == "target" else "--helper-quantization"
        if quantization == "fp8":
            if self._capability < (8, 9):
                raise SetupError(f"fp8 needs sm89 or later, not {gpu}; use {option} int8.")
        elif (10, 0) <= self._capability < (12, 0):
            raise SetupError(f"TensorRT-LLM has no {quantization} on {gpu}; use {option} fp8.")
        elif _common_width(job.checkpoint) % _TILE:
            raise SetupError(
                f"{job.checkpoint} has layers whose width is no multiple of {_TILE}, as "
                f"{quantization} needs; leave {option} out."
            )

    def build(self, job: Job, folder: Path, scratch: Path) -> None:
        log = scratch / "build.log"
        with stage(f"Converting to {job.model.quantization or job.model.dtype}"), logging_to(log):
            model = self._convert(job, scratch)
        with stage(f"Compiling with tensorrt_llm for {self.builder.gpus[0]}"):
            with logging_to(log):
                engine = self._llm.build(model, self._config(job, scratch))
            # The builder or the plugin turns it off with only a warning, and a call would then
            # ignore the cache.
            is_on = engine.config.build_config.plugin_config.use_paged_context_fmha
            if not is_on or _UNFUSED in log.read_bytes():
                raise SetupError(
                    f"TensorRT-LLM has no paged context attention for the {job.role} on this "
                    "GPU; use --runtime tensorrt."
                )
            with logging_to(log):
                engine.save(str(folder))

    def _convert(self, job: Job, scratch: Path) -> Any:
        quantization = job.model.quantization
        algorithm = quantization and self._modeling.QuantAlgo[_ALGORITHMS[quantization]]
        group = _TILE if _common_width(job.checkpoint) % (2 * _TILE) else 2 * _TILE
        options = {
            "dtype": job.model.dtype,
            "quant_config": self._modeling.QuantConfig(quant_algo=algorithm, group_size=group),
        }
        with converter_source(job.checkpoint, scratch) as source:
            family = self._llm.AutoModelForCausalLM.get_trtllm_model_class(source)
            if quantization not in _CALIBRATED:
                return family.from_hugging_face(source, **options)
            family.quantize(source, "quantized", **options)
            model = family.from_checkpoint("quantized")
        model.config.logits_dtype = "float32"  # as the runtime binds them; calibration sets 16 bits
        return model

    def _config(self, job: Job, scratch: Path) -> Any:
        limits = job.limits
        config = self._llm.BuildConfig(
            max_batch_size=limits.max_batch_size,
            max_input_len=job.model.max_len,
            max_seq_len=job.model.max_len,
            max_num_tokens=limits.max_tokens,
            opt_num_tokens=job.usual_batch * job.usual_query,
            # This mode only widens `last_token_ids` to several rows of logits per request. The
            # draft gets it too, since its costs are measured on the same shapes.
            speculative_decoding_mode=self._modeling.SpeculativeDecodingMode.DRAFT_TOKENS_EXTERNAL,
            max_draft_len=limits.draft_length,
            output_timing_cache=str(scratch / "timing.cache"),
        )
        plugins = config.plugin_config
        plugins.use_paged_context_fmha = True
        plugins.use_fp8_context_fmha = False
        plugins.tokens_per_block = _BLOCK
        plugins.gemm_plugin = None if job.model.quantization == "fp8" else "auto"
        return config


def _common_width(checkpoint: Checkpoint) -> int:
    """The greatest divisor of the input width of every linear layer."""
    config = checkpoint.config
    geometry = Geometry.of(config, torch.float16)
    attention = geometry.heads * geometry.head_size
    return math.gcd(config.hidden_size, config.intermediate_size, attention)
