"""The two ends of a bidirectional call, on the layer that grpcio's Python API is written in.

That API passes each message through a further thread or task, and waking those costs more than all
the rest of a small round. Here whoever has a frame starts sending it, and whoever waits for one
collects the completions. The layer is private to grpcio, so only this module touches it, and
pyproject.toml admits only the releases that it has been tested with.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from ef21.common.net.runtime import grpc

_core: Any = import_module("grpc._cython.cygrpc")

_NO_FLAGS = 0
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CALL_GOES_ON = (None, ())
"""What a server's loop expects from a completion's callback."""


class Status(NamedTuple):
    code: grpc.StatusCode
    details: str


class _End(ABC):
    """gRPC takes one outgoing frame at a time, so the others wait here."""

    def __init__(self) -> None:
        self._outbox: deque[Iterator[bytes] | None] = deque()
        """Whoever makes it non-empty starts on its head, and each completion carries on."""
        self._outbox_lock = threading.Lock()

    def send(self, frames: Iterator[bytes] | None) -> None:
        """Queue frames, or with None the end of them. Each is read only when the last has left."""
        with self._outbox_lock:
            idle = not self._outbox
            self._outbox.append(frames)
        if idle:
            self._send_next()

    @abstractmethod
    def _give_up(self) -> None: ...

    @abstractmethod
    def _start_sending(self, operations: tuple[Any]) -> None: ...

    @abstractmethod
    def _finish_sending(self) -> None: ...

    def _send_next(self) -> None:
        try:
            while (frames := self._outbox[0]) is not None:
                if (frame := next(frames, None)) is not None:
                    self._start_sending((_core.SendMessageOperation(frame, _NO_FLAGS),))
                    return
                with self._outbox_lock:
                    self._outbox.popleft()
                    if not self._outbox:
                        return
            self._finish_sending()
        except BaseException:
            # With a frame missing, nothing that follows could be understood.
            self._give_up()
            raise


class ClientCall(_End):
    """It has no thread. Queued frames move on only while someone is in `receive` or `poll`."""

    def __init__(self, channel: Any, method: str, metadata: Iterable[tuple[str, str]]) -> None:
        super().__init__()
        self.status: Status | None = None
        """How the call ended, once that is known."""
        self.interrupted = False
        """An exception, such as Ctrl-C's, has struck inside grpcio and so ended the call."""
        self._frame: bytes | None = None
        self._collecting = threading.RLock()
        headers = _core.SendInitialMetadataOperation(tuple(metadata), _NO_FLAGS)
        batches = (
            ((headers, _core.ReceiveStatusOnClientOperation(_NO_FLAGS)), self._ended),
            ((_core.ReceiveInitialMetadataOperation(_NO_FLAGS),), _ignore),
        )
        self._call = channel._channel.segregated_call(
            _NO_FLAGS, method.encode(), None, None, None, None, batches
        )

    def receive(self) -> bytes | None:
        """Wait for a frame, or return None if the call has ended.

        Nothing is read ahead, so a receiver that falls behind holds the sender back.
        """
        if self.interrupted:
            return None
        with self._collecting:
            try:
                self._call.operate((_core.ReceiveMessageOperation(_NO_FLAGS),), self._received)
                while self._frame is None and self.status is None:
                    event = self._call.next_event()
                    event.tag(event)
                while self._frame is None and self._collect_ready():
                    pass
            except BaseException:
                self._give_up()
                raise
            frame, self._frame = self._frame, None
        return frame

    def poll(self) -> None:
        """Send what can be sent, and notice the call's end, unless another thread is doing so."""
        if self._collecting.acquire(blocking=False):
            try:
                self._collect_ready()
            except Exception:
                # If it lasts, the caller's own thread meets it on the next call.
                self._give_up()
            finally:
                self._collecting.release()

    def cancel(self) -> None:
        self._call.cancel(_core.StatusCode.cancelled, "cancelled")

    def close(self) -> None:
        self.cancel()
        while self.receive() is not None:
            pass

    def _give_up(self) -> None:
        # A completion may be lost, or grpcio may have freed their queue.
        self.interrupted = True
        self.status = self.status or Status(grpc.StatusCode.CANCELLED, "interrupted")
        self.cancel()

    def _start_sending(self, operations: tuple[Any]) -> None:
        self._call.operate(operations, self._sent)

    def _finish_sending(self) -> None:
        self._call.operate((_core.SendCloseFromClientOperation(_NO_FLAGS),), _ignore)

    def _collect_ready(self) -> bool:
        """Handle the completions so far, without waiting. False means that none can follow."""
        # An empty batch completes at once, and is refused when no other is outstanding.
        if self.interrupted or not self._call.operate((), None):
            return False
        while (event := self._call.next_event()).tag is not None:
            event.tag(event)
        return True

    def _sent(self, event: Any) -> None:
        if event.success:
            self._send_next()

    def _received(self, event: Any) -> None:
        self._frame = event.batch_operations[0].message()

    def _ended(self, event: Any) -> None:
        trailers = event.batch_operations[1]
        code = _CODES.get(trailers.code(), grpc.StatusCode.UNKNOWN)
        self.status = Status(code, trailers.details() or "")


class Guard(Protocol):
    def __call__(self, work: Callable[..., None], /, *arguments: Any) -> None:
        """Do the work. Raising would end the thread that serves every call."""


class ServerCall(_End):
    """It holds no thread. Its callbacks run on the server's own, each through `guard`."""

    def __init__(self, context: Any, respond: Callable[[None], None], guard: Guard) -> None:
        super().__init__()
        self.context: grpc.ServicerContext = context
        self._call = context._rpc_event.call
        self._respond = respond
        self._guard = guard

    def receive(self, take: Callable[[bytes | None], None]) -> None:
        """Have `take` called with the next frame, or with None if there are no more."""

        def received(event: Any) -> object:
            self._guard(take, event.batch_operations[0].message())
            return _CALL_GOES_ON

        self._call.start_server_batch((_core.ReceiveMessageOperation(_NO_FLAGS),), received)

    def when_over(self, callback: Callable[[], None]) -> bool:
        """Return False, and never call it, if the call is over already."""

        def end() -> None:
            # Frames that will never leave may hold files, and refer back to this call.
            self._outbox = deque([None])
            callback()

        return self.context.add_callback(lambda: self._guard(end))

    def _give_up(self) -> None:
        self.context.cancel()

    def _start_sending(self, operations: tuple[Any]) -> None:
        self._call.start_server_batch(operations, self._sent)

    def _finish_sending(self) -> None:
        self._respond(None)

    def _sent(self, event: Any) -> object:
        if event.success:
            self._guard(self._send_next)
        return _CALL_GOES_ON


def _unguarded(work: Callable[..., None], /, *arguments: Any) -> None:
    work(*arguments)


def handler(
    accept: Callable[[ServerCall], None], guard: Guard = _unguarded
) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """Serve a method on a `grpc.server`, by giving each of its calls to `accept`."""

    def begin(_requests: object, context: Any, respond: Callable[[None], None]) -> None:
        context.send_initial_metadata(())
        guard(accept, ServerCall(context, respond, guard))

    # A thread of its own, so that no new call waits behind the server's blocking handlers.
    vars(begin).update(
        experimental_non_blocking=True, experimental_thread_pool=ThreadPoolExecutor(1)
    )
    return grpc.stream_stream_rpc_method_handler(begin)


def _ignore(_event: Any) -> None:
    pass
