"""Where the server may listen, and its life from the first request to the last."""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from edgeuq.bundle import BundlePath
from edgeuq.errors import OptionError, needs_extra
from edgeuq.limits import FALSE_ALARM_EVERY, HOST, PORT
from edgeuq.monitor.watch import Sensitivity
from edgeuq.scoring.job import Job
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions

KEY_VARIABLE = "EDGEUQ_API_KEY"
# Longer than clients and proxies keep an idle connection: a request that crosses a close is lost.
_IDLE_SECONDS = 120
_LAST_SECONDS = 20  # for the scoring that is in flight at SIGTERM


class _Listener(socket.socket):
    def listen(self, backlog: int = 0, /) -> None:
        """asyncio accepts `backlog` at a time, which must be few. Many more may wait."""
        super().listen(socket.SOMAXCONN)


def _to_standard_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def serve(
    bundle: BundlePath = None,
    *,
    host: str = HOST,
    port: int = PORT,
    no_auth: bool = False,
    allow_host: str | Sequence[str] = (),
    log: str | os.PathLike[str] | None = None,
    reading: ReadOptions | None = None,
    false_alarm_every: int = FALSE_ALARM_EVERY,
    every: int = 1,
    on_message: Callable[[str], None] = _to_standard_error,
    **options: Any,
) -> None:
    """Answer HTTP requests until SIGTERM or Ctrl-C, and then finish those in flight.

    `options` are the keywords of `edgeuq.scoring.score` that choose the device, the method and
    the decisions. Port 0 takes any free one. `on_message` hears the address, and then each
    reload and alarm. `allow_host` names the proxies or web pages that may use a server without
    a token. Each result is appended to any `log`, with an id and the time.
    """
    with needs_extra("serve", "Serving"):
        import uvicorn

        from edgeuq.serve.access import Access, check_host_names
        from edgeuq.serve.connections import Connection, most_connections
        from edgeuq.serve.routes import Routes
        from edgeuq.serve.service import Service

    reading = reading or ReadOptions()
    job = Job.of(options, skip_bad_rows=reading.on_error == "skip")
    sensitivity = Sensitivity(false_alarm_every, every)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    hosts = [allow_host] if isinstance(allow_host, str) else list(allow_host)
    check_host_names(hosts)
    with (
        _bound(host, port, key, no_auth) as listener,
        Service(
            bundle, job, reading, sensitivity, on_message, None if log is None else Path(log)
        ) as service,
    ):
        listener.listen()
        address, port = listener.getsockname()[:2]
        access = Access(key, ipaddress.ip_address(address).is_loopback, [host, *hosts])
        address = f"[{address}]" if ":" in address else address
        service.say(f"Serving {service.served.describe()} at http://{address}:{port}")
        settings = uvicorn.Config(
            Routes(service, access).application(),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_LAST_SECONDS,
            backlog=max(most_connections() // 8, 1),
        )
        uvicorn.Server(settings).run([listener])


def allowed_address(host: str, port: int, key: str, no_auth: bool) -> tuple[Any, ...]:
    """The socket's family, type, protocol and address."""
    if key and no_auth:
        raise OptionError(
            f"{KEY_VARIABLE} asks for a token, and {option('--no-auth')} for none. Drop one."
        )
    if not 0 <= port < 2**16:
        raise OptionError(f"{option('--port')} must lie from 0 to 65535, not {port}.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"{option('--host', repr(host))} is no address. Give one of this machine's, such as "
            f"{HOST}."
        ) from error
    # Of the two addresses of `localhost`, every client tries the IPv4 one.
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not (key or no_auth or ipaddress.ip_address(address[0]).is_loopback):
        raise OptionError(
            f"At {host}, other machines could use the model. Set {KEY_VARIABLE} to a token that "
            f"they must send, or add {option('--no-auth')}."
        )
    return family, kind, protocol, address


def _bound(host: str, port: int, key: str, no_auth: bool) -> socket.socket:
    """Before the model is loaded, so that a port in use fails at once."""
    *kind, address = allowed_address(host, port, key, no_auth)
    # asyncio turns off Nagle's delay of 40 ms only where the socket names its protocol.
    listener = _Listener(*kind)
    try:
        if os.name == "posix":  # elsewhere this would take a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OptionError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another with "
            f"{option('--port')} or {option('--host')}."
        ) from error
    return listener
