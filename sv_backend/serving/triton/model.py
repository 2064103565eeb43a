"""The Python-backend model. This is the only module that touches Triton's API."""

import json
import logging
from typing import Any

import triton_python_backend_utils as pb_utils

from sv_backend.config import Settings
from sv_backend.errors import RequestError, SVError, UnavailableError
from sv_backend.logs import show_progress
from sv_backend.serving.loop import EngineLoop
from sv_backend.serving.output import Output
from sv_backend.serving.triton.call import Arrays, Call
from sv_backend.serving.triton.responder import Responder

log = logging.getLogger(__name__)

# Names only: the server adds its classes and constants to `pb_utils` after this import.
_STATUS = {RequestError.code: "INVALID_ARG", UnavailableError.code: "UNAVAILABLE"}


class _Channel:
    def __init__(self, request: Any) -> None:
        # Triton releases the request when `execute` returns; only its sender may be kept.
        self._sender = request.get_response_sender()
        self._id = request.request_id()
        self.is_cancelled = self._sender.is_cancelled

    def send(self, outputs: Arrays) -> None:
        tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items()]
        self._sender.send(pb_utils.InferenceResponse(tensors))

    def fail(self, error: SVError, final: bool = False) -> None:
        # A gRPC stream gives the client only the text, so the code and the id go in it.
        text = f"[{error.code}] {error}" + (f" (request {self._id})" if self._id else "")
        status = getattr(pb_utils.TritonError, _STATUS.get(error.code, "INTERNAL"))
        response = pb_utils.InferenceResponse(error=pb_utils.TritonError(text, status))
        self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)

    def finish(self) -> None:
        self._sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        show_progress()
        parameters = json.loads(args["model_config"]).get("parameters", {})
        # Triton's own parameters, such as EXECUTION_ENV_PATH, are in capitals.
        values = {k: v["string_value"] for k, v in parameters.items() if not k.isupper()}
        try:
            self._loop = EngineLoop(Settings(**{k: v for k, v in values.items() if v}))
        except SVError as error:
            log.error("[%s] %s", error.code, error)  # Triton's own report escapes and pads it
            raise pb_utils.TritonModelException(str(error)) from None
        self._responder = Responder(self._loop.cancel)

    def execute(self, requests: list[Any]) -> None:
        """Only enqueues. An exception here would fail every request of the batch."""
        for request in requests:
            channel = _Channel(request)
            try:
                call = Call({t.name(): t.as_numpy() for t in request.inputs()}, self._loop.reader)
            except SVError as error:
                channel.fail(error, final=True)
                continue
            except Exception:
                log.exception("Could not read a request")
                channel.fail(
                    SVError("The request could not be read; see the server's log."), final=True
                )
                continue
            sink = self._responder.open(call, channel)
            try:
                self._loop.submit(call.requests, sink)
            except SVError as error:
                sink(Output(error=error))

    def finalize(self) -> None:
        self._loop.close()
        self._responder.close()
