"""Subprocesses that end with this process, however it ends, and take their own children along."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

# It leads a process group. Its input is a pipe that only we hold, so that ends when we do.
_SUPERVISOR = """
import os, signal, subprocess, sys, threading
if os.name == "posix":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Julia exits if it is ignored
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
def end_with_parent():
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL) if os.name == "posix" else child.kill()
threading.Thread(target=end_with_parent, daemon=True).start()
os._exit(min(abs(child.wait()), 255))
"""


def run_child(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    show_errors: bool = False,
    seconds: float | None = None,
) -> tuple[int, bytes]:
    """The exit status, and the output. That includes standard error unless it is shown.

    The child is killed after `seconds`.
    """
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SUPERVISOR, *command],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if show_errors else subprocess.STDOUT,
        start_new_session=os.name == "posix",
    ) as supervisor:
        assert supervisor.stdin is not None and supervisor.stdout is not None
        timer = threading.Timer(seconds or 0, supervisor.stdin.close)
        try:
            if seconds:
                timer.start()
            output = supervisor.stdout.read()
        finally:
            timer.cancel()
        return supervisor.wait(), output
