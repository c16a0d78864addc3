"""The memory of a process, in units of 2^20 bytes."""

import contextlib
import resource
import subprocess
import sys


def _status_megabytes(field, process):
    """0 for a process that has ended."""
    with contextlib.suppress(ProcessLookupError), open(f"/proc/{process}/status") as lines:
        return next((int(line.split()[1]) / 2**10 for line in lines if line.startswith(field)), 0)
    return 0


def peak_megabytes():
    if sys.platform == "linux":  # where `getrusage` counts the parent's peak too
        return _status_megabytes("VmHWM", "self")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def private_megabytes(process="self"):
    """What is resident and in no file, so that processes cannot share it. Only Linux tells."""
    return _status_megabytes("RssAnon", process) if sys.platform == "linux" else float("nan")


def output_and_private_peak(command):
    """The system keeps no such peak, so it is sampled every 2 ms."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        peak = private_megabytes(child.pid)
        while child.returncode is None:
            peak = max(peak, private_megabytes(child.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = child.communicate(timeout=0.002)[0]
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return output, peak
