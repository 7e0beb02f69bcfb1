"""Fuzzes everything that parses a peer's bytes: frames, the coordinator and a worker's replica.

    pip install atheris && python tests/fuzz_wire.py -max_total_time=600

A crash, an input that takes 10 s, or an allocation of 256 MB ends it with a report. The kernels
are compiled with bounds checks, so that a stray index raises.
"""

import os
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp()
    import atheris

    # numba cannot compile instrumented code, so the kernels are imported first.
    from ef21.common.kernels.loops import quantizer, rice, rows  # noqa: F401

    with atheris.instrument_imports(include=["ef21"]):
        import wire_targets

    corpus = Path(tempfile.mkdtemp())
    for number, sample in enumerate(wire_targets.samples()):
        (corpus / str(number)).write_bytes(sample)
        wire_targets.feed(sample)
    limits = ["-timeout=10", "-malloc_limit_mb=256", "-rss_limit_mb=2048"]
    atheris.Setup([*sys.argv, *limits, str(corpus)], wire_targets.feed)
    atheris.Fuzz()
