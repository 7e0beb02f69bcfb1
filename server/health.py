"""The standard grpc.health.v1 service. It tells nothing of the run, so it asks for no token."""

from ef21.common.net.runtime import grpc

# isort: split
from grpc_health.v1 import health, health_pb2_grpc


def add_to(server: grpc.aio.Server) -> None:
    """Answer SERVING while the server listens and its event loop turns."""
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
