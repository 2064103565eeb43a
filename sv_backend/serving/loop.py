"""Runs the engine on a thread of its own, for servers."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from sv_backend.config import Settings
from sv_backend.errors import EngineStoppedError, RequestError, SVError, UnavailableError
from sv_backend.request import Request
from sv_backend.serving.dispatcher import Dispatcher, Sink
from sv_backend.serving.failures import for_client
from sv_backend.serving.inputs.processor import InputProcessor
from sv_backend.serving.inputs.readers import Readers
from sv_backend.serving.metrics import Metrics
from sv_backend.serving.output import Output
from sv_backend.startup.assembly import assemble
from sv_backend.startup.loading import load_models
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)

_STUCK_SECONDS = 600

Command = Callable[[Dispatcher], None]


@dataclass(eq=False)
class RequestGroup:
    """Sequences that take their room in the queue together, and start and are cancelled so."""

    unfinished: int  # sequences
    row_bytes: int = 0  # of the longest row to read
    guided: bool = False
    cancelled: bool = False
    requests: list[Request] = field(default_factory=list)  # as far as they have been read
    arrived: int = field(default_factory=time.monotonic_ns)


class EngineLoop:
    """Blocks until the models are loaded. Sinks and `on_death` may run on any thread."""

    def __init__(self, settings: Settings, on_death: Callable[[], None]) -> None:
        self._on_death = on_death
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        self._lock = threading.Lock()  # over the next three
        self._open: dict[RequestGroup, Sink] = {}
        self._unfinished = 0  # sequences, over the open jobs
        self._ended: SVError | None = None
        self._step_began: float | None = None
        self._over = threading.Event()  # the engine's thread has ended, or never will
        started: Future[None] = Future()
        threading.Thread(target=self._run, args=(settings, started), daemon=True).start()
        started.result()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._ended is None

    def submit(self, job: RequestGroup, requests: Iterable[Request], sink: Sink) -> None:
        """Take room for the job, or raise. `requests` is lazy: a reader thread draws on it.

        Unless the job is cancelled, `sink` gets a final delta for each sequence, or an error.
        """
        with self._lock:
            if job.cancelled:
                return
            self._check_room(job.unfinished)
            self._open[job] = sink
            self._unfinished += job.unfinished
        self._readers.run(self._read(job, requests), job.row_bytes, job.guided)

    def cancel(self, job: RequestGroup) -> None:
        def drop(dispatcher: Dispatcher) -> None:
            for request in job.requests:
                dispatcher.cancel(request)

        job.cancelled = True
        if self._release(job):
            self._inbox.put(drop)

    def stop(self, error: SVError) -> None:
        """Open and later jobs get this error. It neither waits for the engine nor touches it."""
        with self._lock:
            if self._ended:
                return
            self._ended = error
        self._inbox.put(None)
        self._readers.close()
        for job in list(self._open):
            self._fail(job, error)
        if isinstance(error, EngineStoppedError):
            log.error("[%s] %s", error.code, error)
            self._on_death()

    def close(self) -> None:
        self.stop(UnavailableError("The model is unloading; retry when it is ready."))
        self._over.wait()

    def _check_room(self, sequences: int) -> None:
        if self._ended:
            raise type(self._ended)(str(self._ended))
        if sequences > self._capacity:
            raise RequestError(
                f"The server holds at most {self._capacity} sequences; ask for fewer."
            )
        if self._unfinished + sequences > self._capacity:
            raise UnavailableError(
                f"The server holds at most {self._capacity} sequences; retry later, or raise "
                "max_queue_size."
            )

    def _release(self, job: RequestGroup) -> Sink | None:
        """Give back the job's room. Only the first caller gets its sink."""
        with self._lock:
            if sink := self._open.pop(job, None):
                self._unfinished -= job.unfinished
            return sink

    def _fail(self, job: RequestGroup, error: SVError) -> None:
        try:
            if sink := self._release(job):
                sink(Output(error=error))
        except Exception as broken:  # the other jobs still need theirs
            log.error("Could not report an error: %s", describe(broken))

    def _read(self, job: RequestGroup, requests: Iterable[Request]) -> Iterator[None]:
        """Runs on the readers' threads, and pauses before each request but the first."""
        try:
            unread = iter(requests)
            while job in self._open:
                job.requests.append(request := next(unread))
                request.history.arrived = job.arrived
                if len(job.requests) == job.unfinished:
                    self._inbox.put(partial(self._start, job))
                    return
                yield
        except GeneratorExit:
            raise
        except BaseException as error:  # a Rust library's panic is no Exception
            self._fail(job, for_client(error, "read"))

    def _start(self, job: RequestGroup, dispatcher: Dispatcher) -> None:
        def receive(delta: Output) -> None:
            if (sink := self._open.get(job)) is None:
                return
            if delta.final:
                self._count_finished(job)
            sink(delta)

        if job in self._open:
            for index, request in enumerate(job.requests):
                dispatcher.add(request, receive, index)

    def _count_finished(self, job: RequestGroup) -> None:
        with self._lock:
            if job in self._open:
                job.unfinished -= 1
                self._unfinished -= 1
                if not job.unfinished:
                    del self._open[job]

    def _run(self, settings: Settings, started: Future[None]) -> None:
        # Loading happens here too. OpenMP keeps a team per calling thread, and once there are
        # more threads than cores it stops spinning between kernels, which small models feel.
        try:
            loaded = load_models(settings)
            engine = assemble(settings, loaded)
            dispatcher = Dispatcher(engine, loaded.tokenizer.backend_tokenizer)
            self.processor = InputProcessor(loaded, settings.draft_length)
            self.processor.prepare_guides()
            self.metrics = Metrics(engine)
            self._capacity = len(engine.scheduler.table.lengths) + settings.max_queue_size
            self._readers = Readers()
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)
            return

        try:
            if loaded.executor:  # a loss must be noticed while idle, too
                loaded.executor.ended.add_done_callback(lambda _: self._inbox.put(lambda _: None))
            while self._obey(dispatcher, wait=not engine.busy):
                if loaded.executor:
                    loaded.executor.check()
                self.metrics.observe_step(dispatcher.step())
        except EngineStoppedError as error:
            self.stop(error)
        except BaseException as error:
            log.error("The engine failed: %s", describe(error))
            self.stop(EngineStoppedError("The engine stopped; retry once it has been restarted."))
        finally:
            try:
                if loaded.executor:
                    loaded.executor.close()
            finally:
                self._over.set()

    def _obey(self, dispatcher: Dispatcher, wait: bool) -> bool:
        """Carry out what has arrived, and start the step's clock. False once told to stop."""
        for _ in range(max(self._inbox.qsize(), wait)):
            self._step_began = None
            if (command := self._inbox.get()) is None:
                return False
            self._step_began = time.monotonic()  # an abort, too, may wait for the device
            command(dispatcher)
        self._step_began = time.monotonic()
        return True

    def _watch(self) -> None:
        while not self._over.wait(_STUCK_SECONDS / 100):
            began = self._step_began
            if began is not None and time.monotonic() - began > _STUCK_SECONDS:
                self.stop(EngineStoppedError("A step has not ended; retry after a restart."))
                self._over.set()
