"""Slowing a container's link with tc, in both directions."""

import json
import math
import subprocess

from ef21.common.errors import InputError

_PACKET_BYTES = 1600
_INGRESS = "ef21in"


class _Refused(Exception):
    pass


def shape(megabits: str) -> str:
    """Limit the link to that many Mbit/s, as far as the kernel allows, and say what was done."""
    try:
        rate = float(megabits or 0)
    except ValueError:
        rate = math.nan
    if rate == 0:
        return "The link is not shaped."
    if not 0.01 <= rate <= 1e5:
        raise InputError(f"EF21_MBIT = {megabits!r}: give Mbit/s from 0.01 to 100000, or 0")
    # A burst passes at once, so one larger than a packet would let whole messages through free.
    burst = max(_PACKET_BYTES, round(16 * rate))
    limit = f"root tbf rate {round(1e6 * rate)}bit burst {burst} latency 400ms"
    try:
        device = json.loads(_run("ip -json route show default"))[0]["dev"]
        _run(f"tc qdisc add dev {device} {limit}")
    except _Refused as cause:
        return f"warning: the kernel refuses to shape this link ({cause}); training at full speed."
    try:
        # Only what leaves a device can be queued, so what arrives is sent out of another.
        _run(f"ip link add {_INGRESS} up type ifb")
        _run(f"tc qdisc add dev {_INGRESS} {limit}")
        _run(f"tc qdisc add dev {device} ingress")
        _run(
            f"tc filter add dev {device} ingress protocol all u32 match u32 0 0 "
            f"action mirred egress redirect dev {_INGRESS}"
        )
    except _Refused as cause:
        return (
            f"warning: the kernel refuses to shape downloads ({cause}); "
            f"training with only uploads shaped, to {rate:g} Mbit/s."
        )
    return f"The link is shaped to {rate:g} Mbit/s each way."


def _run(line: str) -> str:
    done = subprocess.run(line.split(), capture_output=True, text=True)
    if done.returncode:
        raise _Refused(" ".join(done.stderr.split()))
    return done.stdout
