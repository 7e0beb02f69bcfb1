"""Each end of a call against grpcio's public API, to show if its inner layer has changed."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from cluster import wait_for

from ef21.common.net import calls
from ef21.common.net.runtime import grpc

METHOD = "/test/Call"


def frames(seed):
    rng = random.Random(seed)
    return [rng.randbytes(rng.choice([0, 1, 100, 300_000])) for _ in range(40)]


@pytest.fixture
def connect():
    """Serve one handler on loopback, and return a channel to it."""
    server = grpc.server(ThreadPoolExecutor(2))
    port = server.add_insecure_port("127.0.0.1:0")

    def serve(handler):
        if not isinstance(handler, grpc.RpcMethodHandler):
            handler = grpc.stream_stream_rpc_method_handler(handler)
        service = grpc.method_handlers_generic_handler("test", {"Call": handler})
        server.add_generic_rpc_handlers([service])
        server.start()
        return channel

    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield serve
    assert server.stop(0).wait(60)


def echo(call):
    def take(frame):
        call.send(None if frame is None else iter([frame]))
        if frame is not None:
            call.receive(take)

    call.receive(take)


def plain_echo(requests, _):
    yield from requests


@pytest.mark.parametrize("handler", [plain_echo, calls.handler(echo)])
def test_a_client_gets_every_frame_in_order_and_then_the_status(connect, handler):
    sent = frames(0)
    with closing(calls.ClientCall(connect(handler), METHOD, [])) as call:
        for batch in (sent[:1], [], sent[1:30], sent[30:]):
            call.send(iter(batch))
        call.send(None)
        assert list(iter(call.receive, None)) == sent
        assert call.status.code == grpc.StatusCode.OK
        assert call.receive() is None


def test_a_server_answers_a_plain_client(connect):
    sent = frames(1)
    assert list(connect(calls.handler(echo)).stream_stream(METHOD)(iter(sent))) == sent


def test_metadata_arrives_and_a_refusal_returns(connect):
    def refuse(_, context):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, dict(context.invocation_metadata())["key"])

    with closing(calls.ClientCall(connect(refuse), METHOD, [("key", "value")])) as call:
        assert call.receive() is None
        assert call.status == (grpc.StatusCode.UNAUTHENTICATED, "value")


def test_polling_alone_sends_a_backlog_and_notices_the_end(connect):
    sent, heard = frames(2), []

    def listen(requests, _):
        heard.extend(requests)
        return iter(())

    with closing(calls.ClientCall(connect(listen), METHOD, [])) as call:
        call.send(iter(sent))
        call.send(None)
        wait_for(lambda: call.poll() or call.status)
    assert heard == sent


def test_another_thread_can_end_a_wait_and_the_server_hears_of_it(connect):
    accepted, over = threading.Event(), threading.Event()

    def accept(call):
        assert call.when_over(over.set)
        accepted.set()

    call = calls.ClientCall(connect(calls.handler(accept)), METHOD, [])
    with closing(call), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call.receive)
        assert accepted.wait(60)
        call.cancel()
        assert waiting.result(60) is None
        assert call.status.code == grpc.StatusCode.CANCELLED
        assert over.wait(60)


def test_a_server_lets_go_of_what_it_could_not_send(connect):
    kept, released = [], threading.Event()

    def endless():
        try:
            while True:
                yield bytes(100_000)
        finally:
            released.set()

    def accept(call):
        kept.append(call)
        assert call.when_over(lambda: None)
        call.send(endless())

    with closing(calls.ClientCall(connect(calls.handler(accept)), METHOD, [])) as call:
        assert call.receive()
    assert released.wait(60)


def test_a_frame_that_cannot_be_made_ends_the_call(connect):
    def failing():
        yield b"first"
        raise OSError("no second")

    with closing(calls.ClientCall(connect(plain_echo), METHOD, [])) as call:
        call.send(failing())
        with pytest.raises(OSError, match="no second"):
            list(iter(call.receive, None))
        assert call.interrupted
        assert call.receive() is None


def test_ctrl_c_at_any_moment_leaves_a_call_that_closes(connect):
    channel, rng = connect(calls.handler(echo)), random.Random(0)

    def converse(call, seconds):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        while True:
            call.send(iter([b"frame"]))
            assert call.receive() == b"frame"

    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(50):
            call = calls.ClientCall(channel, METHOD, [])
            with pytest.raises(KeyboardInterrupt):
                converse(call, rng.uniform(0.001, 0.01))
            call.close()
            assert call.status.code == grpc.StatusCode.CANCELLED
    finally:
        signal.signal(signal.SIGVTALRM, before)
