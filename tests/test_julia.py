import subprocess

from helpers import ROOT, julia

from pyjdiff._bridge.locate import find_julia
from pyjdiff._bridge.startup import julia_environment


def test_julia_suite():
    julia("nothing")  # installs Julia and compiles the package, if this test comes first
    command = [find_julia().executable, "--startup-file=no", str(ROOT / "tests/julia/runtests.jl")]
    done = subprocess.run(command, env=julia_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "Test Summary" in done.stdout, done.stdout + done.stderr
