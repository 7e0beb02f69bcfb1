"""The master's gRPC server: its port, its TLS, its keepalive and whom it lets in."""

import resource
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ef21.common.errors import InputError
from ef21.common.limits import MAX_WORKERS
from ef21.common.net import calls
from ef21.common.net.address import Address
from ef21.common.net.channels import SERVICE
from ef21.common.net.runtime import grpc
from ef21.common.wire.chunks import MAX_FRAME_BYTES
from ef21.server import health
from ef21.server.identity import Identity

_PING_TIMEOUT_MS = 600_000
_INSPECTING_THREADS = 64
"""Each download by `ef21 fetch` holds one. Workers, and callers without the token, hold none."""


class _Gate(grpc.ServerInterceptor):
    """Turns away a call without the token before anything of it is read."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._refusal = calls.handler(_refuse)

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], details: Any
    ) -> Any:
        public = details.method.startswith(f"/{health.SERVICE}/")
        if public or self._identity.admits(details.invocation_metadata):
            return continuation(details)
        return self._refusal


def _refuse(call: calls.ServerCall) -> None:
    call.context.set_code(grpc.StatusCode.UNAUTHENTICATED)
    call.context.set_details("wrong token")
    call.send(None)


def require_free(address: Address) -> None:
    """gRPC says only that it failed to bind, so ask the system for the cause beforehand."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise InputError(f"cannot listen on {address}: {cause}") from None


def allow_many_connections() -> None:
    """Each worker takes two descriptors, and the usual soft limit is 1,024."""
    wanted = 4 * MAX_WORKERS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def training(train: "grpc.RpcMethodHandler[bytes, bytes]") -> grpc.GenericRpcHandler:
    return grpc.method_handlers_generic_handler(SERVICE, {"Train": train})


def start(
    address: Address,
    identity: Identity,
    services: Iterable[grpc.GenericRpcHandler],
    grace: float,
    *,
    insecure: bool,
) -> tuple[grpc.Server, Address]:
    """Return a running server, and the address that it has."""
    options = [
        # Otherwise a second master would share the port without a word.
        ("grpc.so_reuseport", 0),
        ("grpc.enable_channelz", 0),
        ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
        # A worker's gRPC threads answer pings even while user code holds the GIL, and the
        # answer's bytes are its sign of life. But an answer may wait behind a slow transfer,
        # so its lateness alone proves nothing.
        ("grpc.keepalive_time_ms", round(1000 * grace / 8)),
        ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
        ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]
    pool = ThreadPoolExecutor(_INSPECTING_THREADS)
    server = grpc.server(pool, [*services, health.service()], [_Gate(identity)], options)
    try:
        if insecure:
            port = server.add_insecure_port(str(address))
        else:
            port = server.add_secure_port(str(address), identity.credentials())
    except RuntimeError:
        raise InputError(f"cannot listen on {address}") from None
    server.start()
    return server, Address(address.host, port)
