"""Joining a Ray cluster, or starting one that neither listens nor calls beyond this machine."""

import inspect
import ipaddress
import logging
import os
import pkgutil
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from edgeuq.errors import DeviceError, EdgeuqError, OptionError, first_line, needs_extra
from edgeuq.spelling import option

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
_CONNECT_SECONDS = 10
_STANDARD_ERROR = 2
_CORE_LOG_LEVEL = "RAY_BACKEND_LOG_LEVEL"
_NO_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Ray's switch for a cluster of one machine, on Linux too. Without it, Ray swaps 127.0.0.1 for the
# address of the route to 8.8.8.8, and listens on every interface. Each process reads it once, as it
# imports Ray. It does not keep a process from joining a cluster of many machines.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# With the dashboard and usage reports both off, Ray still starts the dashboard's process, which
# then asks three clouds' metadata services where it runs. No option prevents that. This is the
# only private name of Ray's in use, and the reason that pyproject.toml allows one minor version.
STARTS_DASHBOARD = "ray._private.node.Node.start_api_server"


def check_address(address: str | None) -> None:
    if address is None or address == "auto":
        return
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match["port"]) < 2**16:
        raise OptionError(
            f"{option('--address')} must be auto, or HOST:PORT as `ray start --head` prints it, "
            f"not {address!r}. Ray Data does not run through ray:// or the dashboard's address."
        )


def import_ray() -> ModuleType:
    with needs_extra("ray", f"{option('--engine', 'ray')}"), _variables(_LOOPBACK_ONLY):
        import ray
        import ray.data
    return ray


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Ray, ready to use. A connection that the caller made earlier is used, and left open."""
    ray = import_ray()
    with ExitStack() as stack:
        stack.enter_context(_variables(_NO_USAGE_REPORTS))
        stack.enter_context(_silenced("ray", "ray.data"))
        stack.enter_context(_replaced("sys.stdout", _OutputWithoutRay(sys.stdout)))
        if not ray.is_initialized():
            stack.callback(ray.shutdown, wait_for_processes=True)
            with _keeping_sigterm_handler(), _quiet_core():
                if address is None:
                    _start(ray)
                else:
                    _join(ray, address)
        elif address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise DeviceError(
                f"This process has already joined the Ray cluster at {joined}. "
                "Leave out the address, or call ray.shutdown() first."
            )
        yield


class _OutputWithoutRay:
    """Whatever its options say, Ray prints a worker's death on standard output, among results."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if self._stream is None or _is_rays_thread():
            return len(text)
        return self._stream.write(text)

    def flush(self) -> None:
        if self._stream is not None:
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_rays_thread() -> bool:
    """Told by where the thread began, since Ray wraps `print` and so is in every print's stack."""
    stack = traceback.walk_stack(inspect.currentframe())
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in stack]
    began_in = next((name for name in reversed(modules) if name != "threading"), "")
    return began_in.partition(".")[0] == "ray"


def _start(ray: ModuleType) -> None:
    try:
        with (
            _variables(_LOOPBACK_ONLY),
            # Where the caller imported Ray first, the variable comes too late for this process.
            _replaced("ray.util.get_node_ip_address", lambda: "127.0.0.1"),
            _replaced(STARTS_DASHBOARD, lambda *arguments, **options: None),
        ):
            # A TPU, if Ray looked for one, would be described by a metadata service too.
            _init(ray, "local", include_dashboard=False, resources={"TPU": 0})
    except Exception as error:
        raise DeviceError(
            f"Ray did not start: {first_line(error)}. Check that `ray start --head` works here, "
            f"or use {option('--engine', 'local')}."
        ) from error


def _join(ray: ModuleType, address: str) -> None:
    try:
        with ExitStack() as stack:
            if address != "auto" and _is_this_machine_alone(address):
                stack.enter_context(_variables(_LOOPBACK_ONLY))
            _init(ray, address)
    except EdgeuqError:
        raise
    except Exception as error:
        raise _refusal(address, error) from error


def _init(ray: ModuleType, address: str, **options: Any) -> None:
    # Workers' output would land among the results.
    ray.init(address, log_to_driver=False, configure_logging=False, **options)


def _is_this_machine_alone(address: str) -> bool:
    """Whether the address is a loopback one. Ray would retry a dead one for many minutes."""
    match = _ADDRESS.fullmatch(address)
    assert match is not None
    host, port = match["ipv6"] or match["host"], int(match["port"])
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as probe:
            return ipaddress.ip_address(probe.getpeername()[0]).is_loopback
    except OSError as error:
        raise DeviceError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check it with `ray "
            f"status`, or leave out {option('--address')} to use this machine alone."
        ) from error


def _refusal(address: str, error: Exception) -> EdgeuqError:
    versions = re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))
    if len(versions) == 2:
        theirs, ours = (f"Ray {ray} on Python {python}" for ray, python in versions)
        return DeviceError(
            f"The cluster at {address} runs {theirs}, and this is {ours}. "
            "Install the same versions on both."
        )
    return DeviceError(
        f"Cannot join the Ray cluster at {address}: {first_line(error.__cause__ or error)}. "
        "Run this on one of its machines; `ray start --address HOST:PORT --num-cpus 0` makes "
        "this machine one."
    )


@contextmanager
def _replaced(name: str, value: object) -> Iterator[None]:
    """A name that has gone is an error, so that Ray never starts without a protection."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        if getattr(owner, attribute) is value:  # else its later replacement is not ours to undo
            setattr(owner, attribute, original)


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets these environment variables for a while, and touches no others."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _quiet_core() -> Iterator[None]:
    """Ray's C++ core prints errors from which it recovers, unless it starts at this level."""
    if _CORE_LOG_LEVEL in os.environ:
        yield
        return
    # It announces that level too, straight to the descriptor.
    original = os.dup(_STANDARD_ERROR)
    try:
        with Path(os.devnull).open("wb") as nowhere, _variables({_CORE_LOG_LEVEL: "fatal"}):
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
            yield
    finally:
        os.dup2(original, _STANDARD_ERROR)
        os.close(original)


@contextmanager
def _silenced(*loggers: str) -> Iterator[None]:
    """Keeps Ray's log off the terminal. Ray Data's files, under /tmp/ray, still get it."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    with ExitStack() as stack:
        for name in loggers:
            for handler in logging.getLogger(name).handlers:
                if isinstance(handler, logging.StreamHandler):
                    handler.addFilter(nothing)
                    stack.callback(handler.removeFilter, nothing)
        yield


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray installs its own, which prints a stack and changes the exit status."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
