"""A terminal in a copy of `examples/`, in which a page's commands can be typed."""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.manual import ROOT

_STYLE = re.compile(r"\x1b\[[\d;]*m")
_PRINTED_ADDRESS = "127.0.0.1:8000"


class Terminal:
    """Every command is a process of its own, as a user's is."""

    def __init__(self, folder, patch):
        self._patch = patch
        self._server, self._address = None, None
        self.folder = folder
        shutil.copytree(ROOT / "examples", folder / "examples")
        patch.chdir(folder)
        patch.syspath_prepend(folder / "examples")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("COLUMNS", "100")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("EDGEUQ_API_KEY", raising=False)

    def type(self, command):
        """What it prints: its results, and then its messages. It must succeed."""
        if command.startswith("cd "):
            self._patch.chdir(command.removeprefix("cd "))
            return ""
        if command.startswith("edgeuq serve "):
            return self._start_server(command)
        if command == "kill %1":
            self._server.terminate()
            assert self._server.wait() == 0
            return ""
        return self._in_bash(self._aimed(command))

    def run_python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(self._aimed(code), {})
        return printed.getvalue()

    def close(self):
        sys.modules.pop("training", None)  # it knows the folder that it was imported from
        if self._server:
            self._server.kill()
            self._server.communicate()

    def _start_server(self, command):
        """On a free port, since the printed one may be another program's."""
        arguments = [*shlex.split(command.removesuffix("&")), "--port", "0"]
        self._server = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        greeting = self._server.stderr.readline()
        assert greeting.startswith("Serving"), greeting
        self._address = re.search(r"http://(\S+)", greeting)[1]
        return greeting

    def _aimed(self, text):
        if _PRINTED_ADDRESS not in text:
            return text
        assert self._address and self._server.poll() is None, "this terminal has no server"
        return text.replace(_PRINTED_ADDRESS, self._address)

    def _in_bash(self, command):
        reading, screen = os.openpty()
        with subprocess.Popen(
            ["bash", "-c", command], stdout=screen, stderr=subprocess.PIPE
        ) as job:
            os.close(screen)
            printed = b""
            with io.FileIO(reading) as output, contextlib.suppress(OSError):
                while more := output.read(4096):  # Linux ends a terminal's output with an error
                    printed += more
            printed += job.stderr.read()
        assert job.returncode == 0, (command, printed)
        return _STYLE.sub("", printed.decode())
