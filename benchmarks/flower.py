"""Flower's FedAvg. As a program, it is the server: HOST:PORT WORKERS ROUNDS.

It uses `start_server` and `start_client`, whose one open stream per client is quicker than the
polling of Flower's newer runtime. Flower pins an older protobuf, so give it its own environment.
"""

import os
import sys
from collections.abc import Callable

# Flower reads these as it loads.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "ERROR",
}

from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg


def serve(address: str, workers: int, rounds: int) -> None:
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=workers,
        min_available_clients=workers,
        on_fit_config_fn=lambda number: {"done": number - 1},
    )
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    # By default it serves only four clients more than it has cores at once.
    server.set_max_workers(workers)
    start_server(server_address=address, server=server, config=ServerConfig(rounds))


def take_part(address: str, arrays: NDArrays, fit: Callable[[int], None]) -> None:
    """In each round, fill `arrays` with the average and let `fit(rounds done)` change them."""

    class Client(NumPyClient):
        def get_parameters(self, config: dict) -> NDArrays:
            return arrays

        def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
            for array, average in zip(arrays, parameters, strict=True):
                array[...] = average
            fit(config["done"])
            return arrays, 1, {}

    start_client(server_address=address, client=Client().to_client(), max_wait_time=120)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
