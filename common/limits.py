"""The stated limits. Each is checked before memory is allocated for what it bounds."""

MAX_WORKERS = 1024
MAX_SIMULATED_WORKERS = 1_000_000
MAX_NAME_LENGTH = 64
MAX_TENSORS = 100_000

MAX_MODEL_ENTRIES = (1 << 32) - 1
"""Sparse indices are 32 bits wide."""

MAX_MESSAGE_BYTES = (1 << 31) - 1
"""Protobuf's own limit. A model's weights travel in slices, so it bounds only one update."""

MAX_CONTROL_BYTES = 32 << 20
"""Any message that holds no tensors."""

CHUNK_BYTES = 256 << 10
"""The most data in one frame of a stream. It takes 2 s at 1 Mbit/s, and each is a sign of life."""

PROTOCOL_VERSION = 2

MAX_METRICS = 256
"""Different names that one worker may log."""

METRIC_ROUNDS = 16
"""Workers batch their metrics over at most this many rounds."""

CHECKSUM_ROUNDS = 100
"""Replicas are compared at least this often."""

LEAST_ETA = 2.0**-20
"""A rule that recovers the gradient from ĝ divides by η, and so magnifies ĝ's rounding."""

MAX_LOCAL_STEPS = 1 << 20
MAX_AUTO_STEPS = 512
"""The most steps that `method.local_steps = "auto"` puts in a round."""
