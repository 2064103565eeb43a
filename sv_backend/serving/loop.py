"""Runs the engine on a thread of its own, for servers."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from sv_backend.assembly import assemble
from sv_backend.config import Settings
from sv_backend.errors import GenerationError, SVError, UnavailableError
from sv_backend.loading import load_models
from sv_backend.request import Request
from sv_backend.serving.dispatcher import Dispatcher, Sink
from sv_backend.serving.prompts import PromptReader

log = logging.getLogger(__name__)

Command = Callable[[Dispatcher], None]


class EngineLoop:
    """Blocks until the models are loaded. Sinks are called on the engine's thread."""

    def __init__(self, settings: Settings) -> None:
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        self._lock = threading.Lock()  # so that no request slips in behind the loop's last look
        self._ended: SVError | None = None
        started: Future[PromptReader] = Future()
        self._thread = threading.Thread(target=self._run, args=(settings, started), daemon=True)
        self._thread.start()
        self.reader = started.result()

    def submit(self, requests: list[Request], sink: Sink) -> None:
        def add(dispatcher: Dispatcher) -> None:
            for index, request in enumerate(requests):
                dispatcher.add(request, sink, index)

        with self._lock:
            if self._ended:
                raise UnavailableError(str(self._ended))
            self._inbox.put(add)

    def cancel(self, requests: list[Request]) -> None:
        def drop(dispatcher: Dispatcher) -> None:
            for request in requests:
                dispatcher.cancel(request)

        self._inbox.put(drop)

    def close(self) -> None:
        """Requests still open get an error."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self, settings: Settings, started: Future[PromptReader]) -> None:
        # Loading happens here too. OpenMP keeps a team per calling thread, and once there are
        # more threads than cores it stops spinning between kernels, which small models feel.
        try:
            loaded = load_models(settings)
            dispatcher = Dispatcher(assemble(settings, loaded), loaded.tokenizer.backend_tokenizer)
            started.set_result(PromptReader(loaded))
        except BaseException as error:
            started.set_exception(error)
            return

        ended: SVError = UnavailableError("The model is unloading; retry when it is ready.")
        try:
            while self._obey(dispatcher, wait=not dispatcher.engine.busy):
                dispatcher.step()
        except BaseException as error:
            log.exception("The engine stopped")
            ended = GenerationError(f"The engine stopped ({type(error).__name__}); restart it.")
        with self._lock:
            self._ended = ended
        while not self._inbox.empty():
            self._obey(dispatcher, wait=False)
        dispatcher.fail_all(ended)

    def _obey(self, dispatcher: Dispatcher, wait: bool) -> bool:
        """Carry out what has arrived. False once told to stop."""
        for _ in range(max(self._inbox.qsize(), wait)):
            if (command := self._inbox.get()) is None:
                return False
            command(dispatcher)
        return True
