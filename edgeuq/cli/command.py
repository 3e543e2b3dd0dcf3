"""How every command ends: in a line or two, with the right exit status."""

import os
import signal
import sys
import warnings
from typing import Any

import click

from edgeuq.backports import catch_warnings
from edgeuq.cli.terminating import Terminated, unwinding_on_sigterm
from edgeuq.errors import EdgeuqError, EdgeuqWarning, first_line
from edgeuq.spelling import spelling_flags

_SIGNAL_STATUS = 128  # plus the signal's number, as a shell reports it
_SIGPIPE = 13


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(
            click.Option(["--debug"], is_flag=True, help="Show the traceback of an error.")
        )

    def invoke(self, ctx: click.Context) -> Any:
        from edgeuq.tables.remedies import offering  # not for --help, since it loads NumPy

        flags = {flag for each in self.params for flag in each.opts}
        debug = ctx.params.pop("debug") or ctx.find_root().params.get("debug")
        try:
            with unwinding_on_sigterm(), catch_warnings(), spelling_flags(), offering(flags):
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
