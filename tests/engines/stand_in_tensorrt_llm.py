"""TensorRT-LLM for a machine that cannot install it. Its engine has the real one's tensors, and
computes logits from them and from the page pool alone, as the attention plugin is written to."""

import json
import sys
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import torch

from sv_backend.runtimes.pytorch import attention
from tests.engines import stand_in_tensorrt as trt
from tests.toys import stock_model

QuantAlgo = Enum("QuantAlgo", "W8A16 W4A16 W4A16_AWQ FP8")
SpeculativeDecodingMode = SimpleNamespace(NONE=1, DRAFT_TOKENS_EXTERNAL=2)
_CALIBRATED = QuantAlgo.FP8, QuantAlgo.W4A16_AWQ


@dataclass(slots=True)
class QuantConfig:
    quant_algo: QuantAlgo | None = None


@dataclass(slots=True)
class PluginConfig:
    gemm_plugin: str | None = None
    tokens_per_block: int = 32
    use_paged_context_fmha: bool = True
    use_fp8_context_fmha: bool = True


@dataclass(slots=True)
class BuildConfig:
    max_seq_len: int
    max_input_len: int = 1024
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    opt_num_tokens: int | None = None
    max_draft_len: int = 0
    speculative_decoding_mode: int = SpeculativeDecodingMode.NONE
    output_timing_cache: str = "model.cache"
    plugin_config: PluginConfig = field(default_factory=PluginConfig)


class Family:
    """A converted model is only a note of its source. Nothing is really quantised."""

    @staticmethod
    def from_hugging_face(source, dtype, quant_config):
        assert quant_config.quant_algo not in _CALIBRATED
        return _note(source, dtype, quant_config)

    @staticmethod
    def quantize(source, output, dtype, quant_config):
        assert quant_config.quant_algo in _CALIBRATED
        Path(output).write_text(json.dumps(_note(source, dtype, quant_config)))

    @staticmethod
    def from_checkpoint(folder):
        return json.loads(Path(folder).read_text())


def _note(source, dtype, quant_config):
    assert dtype == "float16" and Path(source, "model.safetensors").exists()
    return {"source": source, "algorithm": getattr(quant_config.quant_algo, "name", None)}


def build(model, config):
    def save(folder):
        Path(folder, "rank0.engine").write_text(json.dumps(model | asdict(config)))

    return SimpleNamespace(config=SimpleNamespace(build_config=config), save=save)


def install(patch, version="1.2.1"):
    trt.pretend_gpu(patch, (9, 0))
    modules = {
        "tensorrt_llm": SimpleNamespace(
            __version__=version,
            AutoModelForCausalLM=SimpleNamespace(get_trtllm_model_class=lambda source: Family),
            BuildConfig=BuildConfig,
            build=build,
        ),
        "tensorrt_llm.models.modeling_utils": sys.modules[__name__],
        "tensorrt": SimpleNamespace(
            __version__="10.14.1.48",
            Logger=type("Logger", (int,), {"WARNING": 2}),
            Runtime=trt.runtime_class(_load),
            ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        ),
    }
    for name, module in modules.items():
        patch.setitem(sys.modules, name, module)


def _load(plan):
    built = SimpleNamespace(**json.loads(plan))
    # Any other mode would add `spec_decoding_*` inputs.
    assert built.speculative_decoding_mode == SpeculativeDecodingMode.DRAFT_TOKENS_EXTERNAL
    model = stock_model(built.source)
    attention.install(model)
    layers, page = model.config.num_hidden_layers, built.plugin_config["tokens_per_block"]
    length = built.max_seq_len + built.max_draft_len
    bounds = {
        "tokens": built.max_num_tokens,
        "batch": built.max_batch_size,
        "logits": built.max_batch_size * (built.max_draft_len + 1),
        "blocks": -(-length // page),
        "length": length,
    }
    tensors = {
        "input_ids": ("INT32", ["tokens"]),
        "position_ids": ("INT32", ["tokens"]),
        "last_token_ids": ("INT32", ["logits"]),
        "host_request_types": ("INT32", ["batch"]),
        "context_lengths": ("INT32", ["batch"]),
        "host_context_lengths": ("INT32", ["batch"]),
        "sequence_length": ("INT32", ["batch"]),
        "host_past_key_value_lengths": ("INT32", ["batch"]),
        "kv_cache_block_offsets": ("INT32", [1, "batch", 2, "blocks"]),
        "host_kv_cache_block_offsets": ("INT32", [1, "batch", 2, "blocks"]),
        "host_kv_cache_pool_pointers": ("INT64", [1, 2]),
        "host_kv_cache_pool_mapping": ("INT32", [layers, 2]),
        "host_max_attention_window_sizes": ("INT32", [layers]),
        "host_sink_token_length": ("INT32", [1]),
        "cache_indirection": ("INT32", ["batch", 1, "length"]),
        "host_runtime_perf_knobs": ("INT64", [16]),
        "host_context_progress": ("INT64", [1]),
        "logits": ("FLOAT", ["logits", model.config.vocab_size]),
    }
    return trt.Engine(tensors, [bounds], lambda io: _forward(model, built, SimpleNamespace(**io)))


def _forward(model, built, io):
    page = built.plugin_config["tokens_per_block"]
    generating, ends = io.host_request_types, io.sequence_length
    counts = torch.where(generating == 1, 1, io.host_context_lengths)
    assert generating.tolist() == sorted(generating.tolist()), "context requests come first"
    assert set(generating.tolist()) <= {0, 1}
    assert counts.min() >= 1 and counts.sum() == len(io.input_ids), "lengths cover the tokens"
    assert io.host_context_lengths.max() <= built.max_input_len
    assert io.context_lengths.equal(io.host_context_lengths)
    assert io.host_past_key_value_lengths.equal(ends - generating), "past lengths"
    assert (io.context_lengths <= ends - generating).all() and io.context_lengths.min() >= 1
    assert io.kv_cache_block_offsets.equal(io.host_kv_cache_block_offsets)
    assert ends.max() <= io.host_max_attention_window_sizes.min(), "the ring would wrap"
    assert io.host_max_attention_window_sizes.max() <= io.cache_indirection.shape[2]
    assert io.cache_indirection.shape[2] <= io.kv_cache_block_offsets.shape[3] * page
    assert io.last_token_ids.min() >= 1, "rows count from 1"
    assert io.host_sink_token_length == 0 and io.host_context_progress == 0
    spans = list(zip((ends - counts).tolist(), ends.tolist(), strict=True))
    positions = torch.cat([torch.arange(*span) for span in spans])  # the plugin rotates by these
    assert io.position_ids.tolist() == positions.tolist()

    def attend(layer, query, key, value):
        pool, place = io.host_kv_cache_pool_mapping[layer.index].tolist()
        shape = key.shape[1], page, key.shape[3]
        size = 2 * shape[0] * page * shape[2]
        base = io.host_kv_cache_pool_pointers[pool, 0].item() + 2 * place * size
        new = (tensor[0].split(counts.tolist(), 1) for tensor in (query, key, value))
        outputs = []
        for table, (start, end), q, *pair in zip(
            io.kv_cache_block_offsets[pool].tolist(), spans, *new, strict=True
        ):
            cached = []
            for offsets, fresh in zip(table, pair, strict=True):
                used = offsets[: -(-end // page)]
                pages = [trt.view(base + offset * size, shape, torch.float16) for offset in used]
                for at in range(start, end):
                    pages[at // page][:, at % page] = fresh[:, at - start]
                cached.append(torch.cat(pages, 1)[None, :, :end].float())
            mask = torch.arange(end) <= torch.arange(start, end)[:, None]
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    q[None], *cached, mask, scale=layer.scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, 2).transpose(1, 2)

    output = model(
        input_ids=io.input_ids.long()[None],
        position_ids=positions[None],
        logits_to_keep=io.last_token_ids.long() - 1,
        use_cache=False,
        attend=attend,
    )
    io.logits.copy_(output.logits[0])
