"""Test pyjdiff on a GPU, and time its recurrent layers against PyTorch with cuDNN.

It needs this working tree, CuPy and PyTorch, and no Julia. Start with `--first`, for which SciPy
will do in place of PyTorch.
"""

import argparse
import sys
import time
import traceback

import search_path


def passes(name, check):
    start = time.perf_counter()
    try:
        check()
    except Exception:
        print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
        return False
    print(f"{name} passed in {time.perf_counter() - start:.1f} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only what has one of these in its name")
    parser.add_argument("--stand-in", action="store_true", help="emulate CuPy; no benchmark")
    parser.add_argument("--first", action="store_true", help="a short selection; no benchmark")
    options = parser.parse_args()
    search_path.extend(options.stand_in)

    import pyjdiff as pjd

    pjd.to_device((), "cuda")  # says what is missing, if anything is

    import program_checks

    checks = {name: program_checks.CHECKS[name] for name in program_checks.FIRST}
    if not options.first:
        import gpu_recurrent
        import kernel_checks

        # The benchmark checks its own results, and goes before the many small compilations.
        checks = {} if options.stand_in else {"benchmark": lambda: gpu_recurrent.main([])}
        checks |= program_checks.CHECKS
        checks |= {f"kernel-{name}": check for name, check in kernel_checks.CHECKS.items()}
    names = [name for name in checks if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"nothing matches; there are {', '.join(checks)}")
    failed = [name for name in names if not passes(name, checks[name])]
    print(f"{len(names) - len(failed)} passed, {len(failed)} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
