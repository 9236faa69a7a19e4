"""A server's limits and address. Options are checked with them, so nothing heavy is imported."""

import ipaddress
import socket
from dataclasses import asdict, dataclass

from layermix.core.errors import InputError

KEY_VARIABLE = "LAYERMIX_API_KEY"
STREAMS_SHARE = 0.25


@dataclass(frozen=True)
class Limits:
    """What a server takes on.

    Args:
        body_bytes: The largest request, and the most text in one stream. Past it comes 413.
        rows: The most rows in one request. Past it comes 413.
        queue: The most requests under way. Past it comes 429.
        streams: The most open streams. Past it comes 429.
        memory_mb: For each device: three quarters for recent contexts, and one for open streams.
        idle_seconds: How long a stream may be silent, and a request's body may take to arrive.
    """

    body_bytes: int = 2_000_000
    rows: int = 256
    queue: int = 256
    streams: int = 64
    memory_mb: float = 1000
    idle_seconds: float = 60

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not value > 0:
                raise InputError(f"--limits.{name} must be above 0.")

    @property
    def stream_bytes(self) -> float:
        return STREAMS_SHARE * self.memory_mb * 1e6

    @property
    def context_bytes(self) -> float:
        return self.memory_mb * 1e6 - self.stream_bytes


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Hold the address. Clients are turned away until the server listens on it."""
    if not (api_key or is_loopback(host)):
        raise InputError(
            f"--host {host} would let other machines in. Set {KEY_VARIABLE} to a secret that "
            "clients must send, or leave --host out."
        )
    if not 0 <= port < 2**16:
        raise InputError("--port must be from 1 to 65535, or 0 for any that is free.")
    # asyncio turns off the delay of small packets only where the protocol is named.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise InputError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Choose another with --port "
            "or --host."
        ) from error
    return bound
