"""The decoupled Python-backend model, which holds the engine."""

import json
import logging
import os
import re
import threading
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import psutil
import triton_python_backend_utils as pb_utils

from sv_backend.errors import RequestError, SVError, UnavailableError
from sv_backend.serving.failures import for_client
from sv_backend.serving.loop import EngineLoop
from sv_backend.serving.output import Output
from sv_backend.serving.triton.call import Call
from sv_backend.serving.triton.channel import SenderChannel
from sv_backend.serving.triton.publisher import Publisher
from sv_backend.serving.triton.repository import declare, read_settings
from sv_backend.serving.triton.responder import Reply, Responder
from sv_backend.serving.triton.shutdown import on_shutdown
from sv_backend.serving.triton.tensors import BLS_NAME, CANCEL, INPUTS, TICKET
from sv_backend.system.logs import show_progress
from sv_backend.system.terminal import guard_diagnostics

log = logging.getLogger(__name__)

_SHARING = {
    False: "shares cached prefixes only among requests with the same cache_salt; if all callers "
    "trust each other, set shared_prefix_cache.",
    True: "shares cached prefixes among all requests with no cache_salt, so callers can learn of "
    "each other's prompts.",
}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        show_progress()
        guard_diagnostics()
        self._name = args["model_name"]
        config = json.loads(args["model_config"])
        try:
            self._settings = read_settings(config.get("parameters", {}))
            self._loop = EngineLoop(self._settings, on_death=self._withdraw)
        except SVError as error:
            log.error("[%s] %s", error.code, error)  # Triton's own report escapes and pads it
            raise pb_utils.TritonModelException(str(error)) from None
        self._responder = Responder(self._loop.cancel, self._loop.metrics.count_outcome)
        self._publisher = Publisher(self._loop.metrics, self._name)
        cut = UnavailableError("The server is shutting down; retry on another, or later.")
        on_shutdown(partial(self._loop.stop, cut))
        if self._settings.prefix_caching:
            log.info("Model %s %s", self._name, _SHARING[self._settings.shared_prefix_cache])

    def is_ready(self) -> bool:
        """Asked by Triton 26.03 and later."""
        return self._loop.alive

    def _withdraw(self) -> None:
        """Older servers only report a model as not ready once it is unloaded.

        Only explicit model control allows that, and asking in vain can crash this process:
        Triton 2.51 frees the text of its refusal while we read it.
        """
        command = " ".join(psutil.Process(os.getppid()).cmdline())
        if re.search("--model-control-mode[= ]explicit", command, re.IGNORECASE):
            threading.Thread(target=pb_utils.unload_model, args=[self._name], daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        """Only enqueues, as every request and health probe passes through this one thread.

        An exception here would fail every request of the batch.
        """
        for request in requests:
            channel = SenderChannel(request)
            reply, sink = Reply(channel), None
            try:
                parameters = json.loads(request.parameters())
                if CANCEL in parameters:  # `sv serve` sends these as probes, too
                    self._responder.cancel_ticket(parameters[CANCEL], reply.channel)
                    continue
                reply.ticket, channel.relayed = parameters.get(TICKET), TICKET in parameters
                _refuse_unknown(parameters)
                reply.call = call = self._call(request)
                if channel.relayed:
                    # The caller holds one of Triton's few worker threads until a first response.
                    reply.channel.send({"batch_index": np.zeros((1, 1), np.int32)})
                sink = self._responder.open(reply)
                self._loop.submit(call.job, call.requests(), sink)
            except Exception as error:
                (sink or self._responder.open(reply))(Output(error=for_client(error, "read")))

    def _call(self, request: Any) -> Call:
        # The arrays own their memory, so they outlast the request.
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        timeout, as_bls = request.timeout() / 1e6, self._name == BLS_NAME
        return Call(inputs, timeout, self._loop.processor, self._settings, as_bls)

    def finalize(self) -> None:
        self._loop.close()
        self._responder.close()
        self._publisher.close()


def _refuse_unknown(parameters: dict[str, Any]) -> None:
    """`/generate` turns a field that is not an input into a parameter, which would be ignored."""
    for name in parameters:
        if name in INPUTS:
            raise RequestError(
                f"{name} came as a request parameter; send it as an input, which config.pbtxt "
                f"must declare: {declare('input', name, INPUTS[name])}."
            )
        if name != TICKET and not name.startswith("triton_"):
            hint = (
                " or ".join(get_close_matches(name[:64], INPUTS, cutoff=0.4)) or "docs/serving.md"
            )
            raise RequestError(f"There is no input {name[:64]!r}; see {hint}.")
