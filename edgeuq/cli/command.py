"""How every command ends: in a line or two, with the right exit status."""

import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from edgeuq.errors import EdgeuqError, EdgeuqWarning, first_line
from edgeuq.spelling import spelling_flags

_SIGNAL_STATUS = 128  # plus the signal's number, as a shell reports it
_SIGPIPE = 13

_LOOK_SECONDS = 0.5


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(
            click.Option(["--debug"], is_flag=True, help="Show the traceback of an error.")
        )

    def invoke(self, ctx: click.Context) -> Any:
        from edgeuq.runtime.devices.discovery import OWNS_PROCESS
        from edgeuq.spelling import offering

        OWNS_PROCESS.set()
        flags = {flag for each in self.params for flag in each.opts}
        debug = ctx.params.pop("debug") or ctx.find_root().params.get("debug")
        try:
            with (
                unwinding_on_sigterm(),
                warnings.catch_warnings(),  # noqa: TID251 (a command owns its process)
                spelling_flags(),
                offering(flags),
            ):
                if not debug:
                    warnings.simplefilter("ignore")
                    warnings.showwarning = _show_warning
                warnings.simplefilter("always", EdgeuqWarning)
                super().invoke(ctx)
                sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes standard output again as it exits, and would complain then.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_SIGNAL_STATUS + _SIGPIPE)
        except KeyboardInterrupt as stop:
            number = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
            ctx.exit(_SIGNAL_STATUS + number)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            if debug:
                raise
            raise click.ClickException(_explain(error, flags)) from error


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


def _explain(error: Exception, flags: set[str]) -> str:
    if isinstance(error, EdgeuqError):
        return str(error)
    if isinstance(error, MemoryError):
        lower = " or ".join(flag for flag in ("--max-batch-tokens", "--k") if flag in flags)
        return f"Out of memory. {f'Lower {lower}' if lower else 'Close other programs'}."
    if isinstance(error, OSError):
        return f"{first_line(error)}. Check the path, its permissions and the free space."
    return (
        f"Unexpected {type(error).__name__}: {first_line(error)}. "
        "Run the command again with --debug to see where it arose."
    )


class Terminated(KeyboardInterrupt):
    """No handler of errors sees it."""


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    ended = threading.Event()

    def repeat_if_lost(raised: "weakref.ref[Terminated]") -> None:
        """Python drops what a finaliser raises, and a library's bare `except` may do so too."""
        while not ended.wait(_LOOK_SECONDS):
            if raised() is None:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    def watched(stop: Terminated) -> Terminated:
        threading.Thread(target=repeat_if_lost, args=(weakref.ref(stop),), daemon=True).start()
        return stop

    def terminate(number: int, frame: object) -> NoReturn:
        raise watched(Terminated())  # a variable here would keep it alive through its traceback

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGTERM, previous)
