"""A server for a run that has ended: it offers the results, and turns workers away."""

from typing import Any

from ef21.common.errors import InputError
from ef21.common.net.address import Address
from ef21.common.net.channels import SERVICE
from ef21.common.net.runtime import grpc
from ef21.common.run_folder import RunFolder
from ef21.common.summary import Summary
from ef21.common.wire import failures
from ef21.server import health, listener
from ef21.server.identity import Identity
from ef21.server.inspection import Inspection
from ef21.v1.master_pb2 import Downstream

_GRACE_SECONDS = 20.0


async def start(
    folder: RunFolder, ending: Summary, address: Address, *, insecure: bool
) -> tuple[grpc.aio.Server, Address]:
    identity = Identity.of(folder)

    async def turn_away(_: object, context: Any) -> None:
        if not identity.admits(context.invocation_metadata()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        await context.read()
        error = InputError(f"the run has ended after {ending.rounds} rounds; ef21 fetch gets it")
        await context.write(Downstream(failure=failures.encode(error)).SerializeToString())

    server, bound = listener.bind(address, identity, _GRACE_SECONDS, insecure=insecure)
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
    handlers = {"Train": grpc.stream_stream_rpc_method_handler(turn_away)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    health.add_to(server)
    Inspection(folder, identity, ending).add_to(server)
    await server.start()
    return server, bound
