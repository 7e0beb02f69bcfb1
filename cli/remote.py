"""Asking a master about its run, without joining it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ef21.common.errors import TryAgain, Unreachable
from ef21.common.net.address import Address
from ef21.common.net.channels import explain, open_channel
from ef21.common.net.runtime import grpc
from ef21.common.net.tokens import Token

# isort: split
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub


@dataclass(frozen=True)
class Remote:
    address: Address
    token: Token
    insecure: bool

    @classmethod
    def parse(cls, server: str, token: str, *, insecure: bool) -> "Remote":
        return cls(Address.parse(server), Token.read(token), insecure)

    def is_serving(self, timeout: float) -> bool:
        with self._channel() as channel:
            answer = HealthStub(channel).Check(HealthCheckRequest(), timeout=timeout)
        return bool(answer.status == HealthCheckResponse.SERVING)

    @contextlib.contextmanager
    def _channel(self) -> Iterator[grpc.Channel]:
        try:
            with open_channel(self.address, self.token, insecure=self.insecure) as channel:
                yield channel
        except grpc.RpcError as failure:
            error = explain(failure, self.address, insecure=self.insecure)
            if isinstance(error, TryAgain):
                raise Unreachable(f"no master answers at {self.address}: {error}") from None
            raise error from None
