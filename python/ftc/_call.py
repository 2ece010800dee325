"""Runs one call of the library on a thread of its own.

The calling thread stays in Python. So it hears Ctrl-C, and callbacks run on it, one at a time, where loggers and
notebooks keep their state.
"""

import contextlib
import json
import queue
import shutil
import signal
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from . import _ftc, _results
from ._errors import JobWarning
from ._results import Event

T = TypeVar("T")

# From `_report` to the line that called the package.
_STACK_LEVEL = 5


def installed_command() -> str | None:
    schemes = [sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")]
    return shutil.which("ftc", path=":".join(sysconfig.get_path("scripts", scheme) for scheme in schemes))


class Call:
    def __init__(
        self,
        on_event: Callable[[Event], object] | None,
        threads: int | None = None,
        checkpoint: int | str | None = None,
        *,
        can_stop: bool = True,
    ) -> None:
        self._on_event = on_event
        self._can_stop = can_stop
        self._settings = (threads, None if checkpoint is None else str(checkpoint), installed_command())
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # The first reason to stop, which is raised once the library has returned.
        self._reason: BaseException | None = None
        self._has_left = False

    def on_caller(self, function: Callable[[], T]) -> T:
        """For the library's threads: has the calling thread run `function`, and waits for it."""
        answer: Future[T] = Future()
        done = threading.Event()
        answer.add_done_callback(lambda _: done.set())
        self._requests.put((function, answer))
        while not done.wait(1):
            if self._has_left:
                raise RuntimeError("the caller has left")
        return answer.result()

    def _report(self, text: str) -> None:
        kind, fields = json.loads(text)
        if kind == "Warning":
            warnings.warn(fields["text"], JobWarning, stacklevel=_STACK_LEVEL)
        elif self._on_event:
            self._on_event(getattr(_results, kind)(**fields))

    @contextlib.contextmanager
    def _stopping_on_interrupt(self, native: _ftc.Call) -> Iterator[None]:
        """A first Ctrl-C lets the step end and save. A second does not wait."""

        def interrupt(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._reason = self._reason or KeyboardInterrupt()
            native.stop()

        is_main = threading.current_thread() is threading.main_thread()
        handles = self._can_stop and is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if handles:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if handles:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(self, work: Callable[[_ftc.Call], T]) -> T:
        native = _ftc.Call(lambda text: self.on_caller(lambda: self._report(text)), *self._settings)
        result: Future[T] = Future()

        def worker() -> None:
            try:
                result.set_result(work(native))
            except BaseException as error:  # noqa: BLE001 (the caller raises it)
                result.set_exception(error)
            self._requests.put(None)

        try:
            with self._stopping_on_interrupt(native):
                threading.Thread(target=worker, name="ftc", daemon=True).start()
                while request := self._next():
                    function, answer = request
                    try:
                        answer.set_result(function())
                    except BaseException as error:
                        # A second Ctrl-C does not wait. All else is raised below, once the run has saved.
                        if isinstance(error, KeyboardInterrupt) and (self._reason or not self._can_stop):
                            raise
                        self._reason, self._on_event = self._reason or error, None
                        answer.set_exception(error)
        finally:
            native.stop()
            self._has_left = True
        if self._reason:
            raise self._reason from result.exception()
        return result.result()

    def _next(self) -> tuple[Callable[[], Any], Future[Any]] | None:
        while True:
            # A signal that another thread takes does not end a wait, so each is short.
            with contextlib.suppress(queue.Empty):
                return self._requests.get(timeout=0.1)
