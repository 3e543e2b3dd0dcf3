"""A terminal in a copy of `examples/`, in which a page's commands can be typed."""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgeuq.cli import main
from tests.manual import ROOT

_STYLE = re.compile(r"\x1b\[[\d;]*m")
_IS_PLAIN = re.compile(r"(edgeuq |python examples/)[^|<>]*")  # needs nothing of a shell
_PRINTED_ADDRESS = "127.0.0.1:8000"
# The README, the demo and the text tutorial all begin so, and that takes half of their time.
_SHARED_START = ["python examples/tickets.py", "cd demo/tickets", "edgeuq export model.pt"]


class _Screen(io.TextIOWrapper):
    def isatty(self):
        return True


class Terminal:
    """With a `memory`, it spares each command the import of torch, by running it in this process.

    Terminals that share a memory also run their common start only once. Without one, every
    command is a process of its own, as a user's is.
    """

    def __init__(self, folder, patch, memory=None):
        self._patch, self._memory = patch, memory
        self._typed, self._server, self._address = [], None, None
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
        self._typed.append(command)
        if command.startswith("cd "):
            self._patch.chdir(command.removeprefix("cd "))
            return ""
        if command.startswith("edgeuq serve "):
            return self._start_server(command)
        if command == "kill %1":
            self._server.terminate()
            assert self._server.wait() == 0
            return ""
        if self._memory is None or not _IS_PLAIN.fullmatch(command):
            return self._in_bash(self._aimed(command))
        if self._typed == _SHARED_START[: len(self._typed)]:
            return self._once(command)
        return self._in_this_process(command)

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

    def _once(self, command):
        demo = self.folder / "demo"
        if command in self._memory:
            printed, files = self._memory[command]
            shutil.copytree(files, demo, dirs_exist_ok=True)
        else:
            printed = self._in_this_process(command)
            files = shutil.copytree(demo, self.folder / f"after-{len(self._typed)}")
            self._memory[command] = printed, files
        return printed

    def _in_this_process(self, command):
        program, *arguments = shlex.split(command)
        screen, messages = _Screen(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
        with contextlib.redirect_stdout(screen), contextlib.redirect_stderr(messages):
            if program == "python":
                (script,) = arguments
                runpy.run_path(script, run_name="__main__")
            else:
                with pytest.raises(SystemExit) as end:
                    main(arguments, program)
                assert not end.value.code, (command, messages.getvalue())
        return _STYLE.sub("", screen.buffer.getvalue().decode() + messages.getvalue())
