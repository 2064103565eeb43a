"""The model's tensors, named and shaped as in `tensorrt_llm_bls`. Inputs gain a batch axis."""

from dataclasses import dataclass

MAX_ROWS = 256


@dataclass(frozen=True)
class Tensor:
    type: str
    dims: tuple[int, ...] = (1,)
    param: str | None = None  # the field of SamplingParams that an input sets


INPUTS = {
    "text_input": Tensor("STRING"),
    "stream": Tensor("BOOL"),
    "max_tokens": Tensor("INT32", param="max_tokens"),
    "min_tokens": Tensor("INT32", param="min_tokens"),
    "temperature": Tensor("FP32", param="temperature"),
    "top_k": Tensor("INT32", param="top_k"),
    "top_p": Tensor("FP32", param="top_p"),
    "min_p": Tensor("FP32", param="min_p"),
    "seed": Tensor("UINT64", param="seed"),
    "stop_words": Tensor("STRING", (-1,), param="stop"),
    "ignore_eos": Tensor("BOOL", param="ignore_eos"),
    "repetition_penalty": Tensor("FP32", param="repetition_penalty"),
    "presence_penalty": Tensor("FP32", param="presence_penalty"),
    "frequency_penalty": Tensor("FP32", param="frequency_penalty"),
}

OUTPUTS = {
    "text_output": Tensor("STRING", (-1,)),
    "finish_reason": Tensor("STRING", (-1,)),
    "batch_index": Tensor("INT32"),
    "num_output_tokens": Tensor("INT32"),
    "total_draft_tokens": Tensor("INT32"),
    "total_verified_draft_tokens": Tensor("INT32"),
    "total_accepted_draft_tokens": Tensor("INT32"),
}
