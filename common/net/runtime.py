"""The one place that imports gRPC, which reads these variables only as it loads."""

import os

# A DataLoader forks, and its children never use gRPC. gRPC's fork handlers would stop the
# parent's threads for them, and can deadlock while a call is open.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Every failure is reported once, in our own words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

__all__ = ["grpc"]
