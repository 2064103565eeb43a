"""Converts and builds with TensorRT-LLM's own API."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from sv_backend.build.backend import Job
from sv_backend.build.progress import stage
from sv_backend.errors import SetupError
from sv_backend.manifest import Builder, Limits
from sv_backend.runtimes.engines.libraries import gpu_name, require

_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_PAGE = 32
# Members of its QuantAlgo. The cache is never quantised: that can turn paged attention off.
_ALGORITHMS = {"int8": "W8A16", "int4": "W4A16", "int4-awq": "W4A16_AWQ", "fp8": "FP8"}
_CALIBRATED = ("int4-awq", "fp8")


class TrtLlmBackend:
    def __init__(self) -> None:
        self._llm = require("tensorrt_llm")
        if not torch.cuda.device_count():
            raise SetupError(
                "TensorRT-LLM builds for the GPU that it runs on, and PyTorch finds none; build "
                "on the serving machine, or use --runtime tensorrt with the `rtx` extra."
            )
        self._modeling = import_module("tensorrt_llm.models.modeling_utils")
        gpus = (gpu_name(torch.device("cuda:0")),)
        self.builder = Builder(library="tensorrt_llm", version=self._llm.__version__, gpus=gpus)

    def block_size(self, max_len: int, limits: Limits) -> int:
        return _PAGE

    def check(self, job: Job) -> None:
        config = job.checkpoint.config
        job.checkpoint.require_whole("The tensorrt-llm runtime", "use --runtime tensorrt")
        if config.model_type not in _ARCHITECTURES:
            raise SetupError(
                f"{job.checkpoint} is a {config.model_type}, and the tensorrt-llm runtime takes "
                f"{', '.join(_ARCHITECTURES)}; use --runtime tensorrt."
            )
        # Its sliding window is a ring, in which a rejected draft would overwrite live keys.
        window = getattr(config, "sliding_window", None)
        if window and window < job.model.max_len:
            raise SetupError(
                f"{job.checkpoint} has a sliding window, which TensorRT-LLM cannot roll back; "
                f"use --max-model-len {window}, or --runtime tensorrt."
            )

    def build(self, job: Job, folder: Path, scratch: Path) -> None:
        with stage(f"Converting to {job.model.quantization or job.model.dtype}"):
            model = self._convert(job, scratch)
        with stage(f"Compiling with tensorrt_llm for {self.builder.gpus[0]}"):
            engine = self._llm.build(model, self._config(job, scratch))
            # It turns this off with only a warning, and a call would then ignore the cache.
            if not engine.config.build_config.plugin_config.use_paged_context_fmha:
                raise SetupError(
                    f"TensorRT-LLM has no paged context attention for the {job.role} on this "
                    "GPU; build without quantisation, or use --runtime tensorrt."
                )
            engine.save(str(folder))

    def _convert(self, job: Job, scratch: Path) -> Any:
        source, quantization = (
            str(job.checkpoint.files.weight_files[0].parent),
            job.model.quantization,
        )
        family = self._llm.AutoModelForCausalLM.get_trtllm_model_class(source)
        algorithm = quantization and self._modeling.QuantAlgo[_ALGORITHMS[quantization]]
        options = {
            "dtype": job.model.dtype,
            "quant_config": self._modeling.QuantConfig(quant_algo=algorithm),
        }
        if quantization not in _CALIBRATED:
            return family.from_hugging_face(source, **options)
        family.quantize(source, str(scratch / "quantized"), **options)
        return family.from_checkpoint(str(scratch / "quantized"))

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
        plugins.tokens_per_block = _PAGE
        plugins.gemm_plugin = None if job.model.quantization == "fp8" else "auto"
        return config
