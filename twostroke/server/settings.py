"""What a server serves, to whom, and how much at a time."""

import ipaddress
import os
import socket
from dataclasses import dataclass, field
from typing import Any

from twostroke.errors import TwostrokeError

KEY_VARIABLE = "TWOSTROKE_API_KEY"


def environment_keys() -> list[str]:
    """An empty one is kept, to be refused: it is most often a secret that failed to arrive."""
    return [key.strip() for key in os.environ[KEY_VARIABLE].split(",")] if KEY_VARIABLE in os.environ else []


@dataclass(frozen=True, kw_only=True)
class Settings:
    bundles: tuple[str, ...]
    load_options: dict[str, Any] = field(default_factory=dict)  # `load`'s, for every bundle
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allow_keyless: bool = False  # beyond loopback
    allowed_hosts: tuple[str, ...] = ()  # names that a keyless server answers to, besides localhost
    max_queue: int = 512  # sequences that run or wait
    max_body_bytes: int = 8 * 2**20
    client_seconds: float = 30.0  # for a client to send its body, or to take a piece of the answer

    def __post_init__(self) -> None:
        for key in self.api_keys:
            if not (key and key.isascii() and key.isprintable()) or " " in key:
                raise TwostrokeError(
                    f"an API key is empty, or has a space, or is not ASCII. Check --api-key and {KEY_VARIABLE}."
                )
        if not 0 <= self.port <= 65535:
            raise TwostrokeError(f"the port must be from 0 to 65535, not {self.port}.")
        for name in "max_queue", "max_body_bytes":
            if getattr(self, name) < 1:
                raise TwostrokeError(f"{name} must be at least 1, not {getattr(self, name)}.")

    def address(self) -> tuple[socket.AddressFamily, str]:
        """Where to listen. It raises for an address that others could reach, unless that is guarded or wanted."""
        try:
            family, _, _, _, (address, *_) = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise TwostrokeError(
                f"cannot listen on {self.host!r}: {error}. Give an address of this machine."
            ) from error
        if not (ipaddress.ip_address(address).is_loopback or self.api_keys or self.allow_keyless):
            raise TwostrokeError(
                f"other machines could reach {self.host}, so it needs a key. Pass --api-key or set {KEY_VARIABLE}; "
                "or pass --allow-keyless to let anyone in."
            )
        return family, str(address)
