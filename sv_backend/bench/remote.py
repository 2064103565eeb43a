"""Arms that run on a server, through Triton's gRPC stream."""

import json
import queue
import secrets
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from sv_backend.bench.run import Arm, Load, Progress, Run, Traffic
from sv_backend.errors import GenerationError, SetupError, first_line
from sv_backend.request import SamplingParams
from sv_backend.serving.output import Output
from sv_backend.serving.triton.tensors import BLS_NAME, INPUTS, NUMPY_TYPES

_SILENCE_SECONDS = 600
_NO_LIMIT = 2**31 - 1
_INPUT_OF = {tensor.param: name for name, tensor in reversed(INPUTS.items()) if tensor.param}
_GUIDES = {"guided_json": "json_schema", "guided_regex": "regex", "guided_grammar": "ebnf_grammar"}
_TOTALS = "total_draft_tokens", "total_verified_draft_tokens", "total_accepted_draft_tokens"


def fields(prompt: Any, params: SamplingParams) -> dict[str, Any]:
    """A streaming request's inputs, for a text, token ids or a conversation."""
    call: dict[str, Any] = {"stream": True, "return_output_ids": True}
    if isinstance(prompt, str):
        call["text_input"] = prompt
    elif isinstance(prompt[0], dict):
        call["messages"] = json.dumps(prompt)
    else:
        call["input_ids"] = prompt
    given = params.model_dump(exclude_unset=True, exclude_none=True)  # the server fills in the rest
    given["max_tokens"] = params.max_tokens or _NO_LIMIT
    for name, value in given.items():
        if value in ((), {}):
            continue
        if name in _GUIDES:
            call |= {"guided_decoding_guide_type": _GUIDES[name], "guided_decoding_guide": value}
        elif name == "logprobs":
            call["return_log_probs"] = True
        elif name in _INPUT_OF:
            call[_INPUT_OF[name]] = value % 2**64 if name == "seed" else value
        else:
            raise SetupError(f"A server has no input for {name}; leave it out.")
    return call


def tensors(call: dict[str, Any]) -> list[grpc.InferInput]:
    inputs = []
    for name, value in call.items():
        array = np.array(value, NUMPY_TYPES[INPUTS[name].type]).reshape(1, -1)
        tensor = grpc.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


def server_arm(address: str, model: str, draft_tokens: int | None = None) -> Arm:
    """`draft_tokens` caps each request's draft.

    A run's requests share one fresh salt: they start from an empty cache, and reuse each other's
    prefixes as they would in process.
    """
    try:
        with grpc.InferenceServerClient(address) as client:
            client.get_model_metadata(model, client_timeout=10)
    except InferenceServerException as error:
        raise SetupError(
            f"No model {model!r} answers at {address} ({first_line(error)}); start `sv serve`, "
            "and give its gRPC port as HOST:PORT."
        ) from None
    common: dict[str, Any] = {"return_perf_metrics": True}
    if model == BLS_NAME:  # without a top_p, it would decode greedily
        common["top_p"] = 1.0

    def arm(
        prompts: list[Any], params: list[SamplingParams], load: Load, progress: Progress
    ) -> Run:
        changes: dict[str, Any] = {"cache_salt": secrets.token_hex()}
        if draft_tokens is not None:
            changes["num_draft_tokens"] = draft_tokens
        pairs = zip(prompts, params, strict=True)
        asked = (fields(prompt, each.model_copy(update=changes)) for prompt, each in pairs)
        calls = [tensors(common | call) for call in asked]
        with grpc.InferenceServerClient(address) as client:
            try:
                return _stream(client, model, calls, load, progress)
            except BaseException:
                client.stop_stream(cancel_requests=True)
                raise

    return arm


def _stream(client: Any, model: str, calls: list[Any], load: Load, progress: Progress) -> Run:
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    totals = np.zeros((len(calls), len(_TOTALS)), int)
    traffic = Traffic(len(calls), load, progress)
    try:
        while traffic.unfinished:
            for index in traffic.due():
                client.async_stream_infer(model, calls[index], request_id=str(index))
            wait = traffic.wait()
            try:
                reply = replies.get(timeout=_SILENCE_SECONDS if wait is None else wait)
            except queue.Empty:
                if wait is None:
                    raise GenerationError("The server stopped answering; see its log.") from None
                continue
            if isinstance(reply, Exception):
                raise reply
            traffic.receive(_delta(reply, totals))
    except InferenceServerException as error:
        raise GenerationError(f"The server failed a request: {first_line(error)}.") from None
    return traffic.run


def _delta(reply: Any, totals: np.ndarray) -> Output:
    index = int(reply.get_response().id)
    latest = [reply.as_numpy(name).item() for name in _TOTALS]
    drafted, verified, accepted = (latest - totals[index]).tolist()
    totals[index] = latest
    tokens, ending = reply.as_numpy("output_ids")[0].tolist(), reply.as_numpy("finish_reason")[0]
    return Output("", tokens, None, ending.decode() or None, drafted, verified, accepted, index)
