"""HOST:PORT, as users type it."""

from typing import NamedTuple
from urllib.parse import urlsplit

from ef21.common.errors import InputError

DEFAULT_PORT = 7021


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Take HOST, HOST:PORT or [IPV6]:PORT. `:PORT` means every interface."""
        try:
            parts = urlsplit(f"//{text.strip()}")
            if text.strip() and parts.netloc == text.strip() and "@" not in text:
                port = DEFAULT_PORT if parts.port is None else parts.port
                return cls(parts.hostname or "0.0.0.0", port)
        except ValueError:
            pass
        raise InputError(f"{text!r} is not an address; write HOST:PORT, as in 192.0.2.1:7021")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
