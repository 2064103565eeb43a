"""TensorRT-LLM for a machine that cannot install it. Its converter reads a folder as the real one
does, and fails where that would fail or go wrong. Its engine has the real one's tensors, and
computes logits from them and from the block pool alone, as the attention plugin is written to."""

import json
import sys
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from sv_backend.models import attention
from tests.runtimes.compiled import stand_in_tensorrt as trt

QuantAlgo = Enum("QuantAlgo", "W8A16 W4A16 W4A16_AWQ FP8")
SpeculativeDecodingMode = SimpleNamespace(NONE=1, DRAFT_TOKENS_EXTERNAL=2)
_CALIBRATED = QuantAlgo.FP8, QuantAlgo.W4A16_AWQ
_INTEGER = QuantAlgo.W8A16, QuantAlgo.W4A16, QuantAlgo.W4A16_AWQ
_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_SCALINGS = ("linear", "dynamic", "longrope", "llama3", "yarn", "mrope")


@dataclass(slots=True)
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    group_size: int = 128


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


def get_trtllm_model_class(source):
    architecture = _read(source, "config.json")["architectures"][0]
    if architecture not in _CLASSES:
        raise NotImplementedError(f"{architecture} is not supported")
    return Family


class Family:
    """A converted model is a config and its weights. Nothing is really quantised."""

    @staticmethod
    def from_hugging_face(source, dtype, quant_config):
        assert quant_config.quant_algo not in _CALIBRATED, "these weights have no scales"
        return _convert(source, dtype, quant_config, "float32")

    @staticmethod
    def quantize(source, output, dtype, quant_config):
        if quant_config.quant_algo not in _CALIBRATED:
            raise ValueError("this quantisation needs no calibration")
        assert "mpt" not in source, "it takes this path for an MPT model's"
        assert "auto_map" not in _read(source, "tokenizer_config.json"), "it runs that Python"
        model = _convert(source, dtype, quant_config, "float16")
        Path(output).mkdir()
        Path(output, "config.json").write_text(json.dumps(vars(model.config)))
        save_file(model.weights, Path(output, "rank0.safetensors"))

    @staticmethod
    def from_checkpoint(folder):
        config = SimpleNamespace(**_read(folder, "config.json"))
        return SimpleNamespace(config=config, weights=load_file(Path(folder, "rank0.safetensors")))


def _read(folder, name):
    return json.loads(Path(folder, name).read_text())


def _convert(source, dtype, quant_config, logits_dtype):
    assert dtype == "float16", "the stand-in's pool has no other type"
    assert not any(word in source.lower() for word in ("vila", "llava", "exaone")), "another family"
    saved = _read(source, "config.json")
    assert "auto_map" not in saved, "it runs that Python"
    saved.pop("rope_parameters", None)  # unknown to the transformers that it pins
    if scaling := saved.get("rope_scaling"):
        assert scaling.get("type", scaling.get("rope_type")) in _SCALINGS, "unsupported scaling"
    saved["mlp_bias"] = False
    if saved["model_type"] == "qwen3":
        saved["attention_bias"] = False

    weights = {}
    for path in sorted(Path(source).glob("*.safetensors")):
        weights |= load_file(path)
    for path in [] if weights else sorted(Path(source).glob("*.bin")):
        weights |= torch.load(path, weights_only=True)
    if saved.get("tie_word_embeddings"):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    algorithm = quant_config.quant_algo
    if algorithm in _INTEGER:
        multiple = quant_config.group_size if algorithm == QuantAlgo.W4A16_AWQ else 64
        widths = {w.shape[1] for name, w in weights.items() if name.endswith("_proj.weight")}
        assert multiple in (64, 128) and not any(width % multiple for width in widths), "widths"
    facts = {"algorithm": getattr(algorithm, "name", None), "group_size": quant_config.group_size}
    config = SimpleNamespace(saved=saved, logits_dtype=logits_dtype, **facts)
    return SimpleNamespace(config=config, weights=weights)


def build(model, config):
    config, capability = deepcopy(config), torch.cuda.get_device_capability(torch.device("cuda:0"))
    algorithm = model.config.algorithm and QuantAlgo[model.config.algorithm]
    if algorithm in _INTEGER and (10, 0) <= capability < (12, 0):
        raise RuntimeError("no integer weights on this GPU")

    def save(folder):
        weights = {name: weight.tolist() for name, weight in model.weights.items()}
        plan = vars(model.config) | asdict(config) | {"weights": weights}
        Path(folder, "rank0.engine").write_text(json.dumps(plan))

    return SimpleNamespace(config=SimpleNamespace(build_config=config), save=save)


def install(patch, version="1.2.1"):
    trt.pretend_gpu(patch, (9, 0))
    modules = {
        "tensorrt_llm": SimpleNamespace(
            __version__=version,
            AutoModelForCausalLM=SimpleNamespace(get_trtllm_model_class=get_trtllm_model_class),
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
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**built.saved)).float().eval()
    weights = {name: torch.tensor(built.weights[name]) for name in model.state_dict()}
    model.requires_grad_(False).load_state_dict(weights)
    attention.install(model)
    layers, block_size = model.config.num_hidden_layers, built.plugin_config["tokens_per_block"]
    length = built.max_seq_len + built.max_draft_len
    bounds = {
        "tokens": built.max_num_tokens,
        "batch": built.max_batch_size,
        "logits": built.max_batch_size * (built.max_draft_len + 1),
        "blocks": -(-length // block_size),
        "length": length,
    }
    logits_type = {"float32": "FLOAT", "float16": "HALF"}[built.logits_dtype]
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
        "logits": (logits_type, ["logits", model.config.vocab_size]),
    }
    return trt.Engine(tensors, [bounds], lambda io: _forward(model, built, SimpleNamespace(**io)))


def _forward(model, built, io):
    block_size = built.plugin_config["tokens_per_block"]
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
    assert io.cache_indirection.shape[2] <= io.kv_cache_block_offsets.shape[3] * block_size
    assert io.last_token_ids.min() >= 1, "rows count from 1"
    assert io.host_sink_token_length == 0 and io.host_context_progress == 0
    spans = list(zip((ends - counts).tolist(), ends.tolist(), strict=True))
    positions = torch.cat([torch.arange(*span) for span in spans])  # the plugin rotates by these
    assert io.position_ids.tolist() == positions.tolist()

    def attend(layer, query, key, value):
        pool, index_in_pool = io.host_kv_cache_pool_mapping[layer.index].tolist()
        shape = key.shape[1], block_size, key.shape[3]
        size = 2 * shape[0] * block_size * shape[2]
        base = io.host_kv_cache_pool_pointers[pool, 0].item() + 2 * index_in_pool * size
        new = (tensor[0].split(counts.tolist(), 1) for tensor in (query, key, value))
        outputs = []
        for table, (start, end), q, *pair in zip(
            io.kv_cache_block_offsets[pool].tolist(), spans, *new, strict=True
        ):
            cached = []
            for offsets, fresh in zip(table, pair, strict=True):
                used = offsets[: -(-end // block_size)]
                blocks = [trt.view(base + offset * size, shape, torch.float16) for offset in used]
                for at in range(start, end):
                    blocks[at // block_size][:, at % block_size] = fresh[:, at - start]
                cached.append(torch.cat(blocks, 1)[None, :, :end].float())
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
