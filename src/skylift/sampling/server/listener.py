"""Running the application under uvicorn, on a thread, so that the caller's own thread can run the model."""

import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from skylift.errors import SkyliftError

_SHUTDOWN_SECONDS = 2


def bind(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one. Connections wait there until `listening` takes them."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio then sets TCP_NODELAY
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SkyliftError(
            f"cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


@contextmanager
def listening(app: Any, listener: socket.socket) -> Iterator[str]:
    """Yields the base URL for a client."""
    options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none", "loop": "asyncio"}
    config = uvicorn.Config(app, timeout_keep_alive=600, timeout_graceful_shutdown=_SHUTDOWN_SECONDS, **options)
    server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
    listener.listen(config.backlog)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    finally:
        server.should_exit = True
        thread.join(2 * _SHUTDOWN_SECONDS)
