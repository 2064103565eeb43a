"""The thin model for plain `infer`, which Triton refuses on a decoupled one. It has no engine: it
calls its sibling and joins the answers."""

import json
import secrets
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from sv_backend.errors import SVError, UnavailableError
from sv_backend.serving.failures import for_client
from sv_backend.serving.triton.channel import SenderChannel, failure, response
from sv_backend.serving.triton.tensors import CANCEL, OUTPUTS, TICKET, UNARY_SUFFIX

_POLL_SECONDS = 0.05


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._engine = args["model_name"].removesuffix(UNARY_SUFFIX)
        self._open: dict[str, SenderChannel] = {}  # by ticket
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._pass_on_cancels, daemon=True)
        self._watcher.start()

    def execute(self, requests: list[Any]) -> None:
        """A thread each: the sibling's queue limit bounds them, as it refuses the rest at once."""
        for request in requests:
            inputs = [
                pb_utils.Tensor(tensor.name(), tensor.as_numpy().copy())
                for tensor in request.inputs()
                if tensor.name() != "stream"
            ]
            details = {"request_id": request.request_id(), "timeout": request.timeout()}
            arguments = SenderChannel(request), inputs, json.loads(request.parameters()), details
            threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def finalize(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _call(self, inputs: list[Any], parameters: dict[str, str], **details: Any) -> Any:
        return pb_utils.InferenceRequest(
            model_name=self._engine,
            inputs=inputs,
            requested_output_names=list(OUTPUTS),
            parameters=parameters,
            **details,
        ).exec(decoupled=True)

    def _relay(
        self,
        channel: SenderChannel,
        inputs: list[Any],
        parameters: dict[str, Any],
        details: dict[str, Any],
    ) -> None:
        ticket, parts, error = secrets.token_hex(16), [], None
        try:
            answers = self._call(inputs, {**parameters, TICKET: ticket}, **details)
            self._open[ticket] = channel
            for answer in answers:
                if answer.has_error():
                    error = f"[{UnavailableError.code}] {answer.error().message()}"
                    break
                outputs = {t.name(): t.as_numpy().copy() for t in answer.output_tensors()}
                if "text_output" in outputs:
                    parts.append(outputs)
                elif "finish_reason" in outputs:  # alone, it holds an error
                    error = outputs["finish_reason"][0].decode()
        except Exception as failed:
            error = f"[{UnavailableError.code}] {failed}"
        self._open.pop(ticket, None)
        try:
            last = failure(error) if error else response(_join(parts))
        except Exception as failed:
            last = failure(f"[{SVError.code}] {for_client(failed, 'answered')}")
        channel.finish(last)

    def _pass_on_cancels(self) -> None:
        """Before Triton 25.04, a call between models cannot be cancelled."""
        while not self._closed.wait(_POLL_SECONDS):
            for ticket, channel in list(self._open.items()):
                with suppress(pb_utils.TritonModelException):  # the sibling may be unloading
                    if channel.is_cancelled():
                        self._open.pop(ticket, None)
                        filler = pb_utils.Tensor("stream", np.zeros((1, 1), bool))
                        list(self._call([filler], {CANCEL: ticket}))


def _join(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """A row per sequence, in order. Token ids are padded with -1 and logprobs with 0."""
    parts.sort(key=lambda part: (part["batch_index"].item(), part["sequence_index"].item()))
    joined = {}
    for name in set(OUTPUTS).intersection(*parts) if parts else ():
        arrays = [part[name] for part in parts]
        width = max(array.shape[-1] for array in arrays)
        if arrays[0].ndim > 1:
            filler = -1 if name == "output_ids" else 0
            gaps = [[(0, 0)] * (a.ndim - 1) + [(0, width - a.shape[-1])] for a in arrays]
            arrays = [
                np.pad(a, g, constant_values=filler) for a, g in zip(arrays, gaps, strict=True)
            ]
        joined[name] = np.concatenate(arrays)
    return joined
