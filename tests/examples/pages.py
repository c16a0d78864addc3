"""Runs the examples on a page of the manual.

A page's Python blocks are all typed at a prompt, as doctests, or are all parts of one script. What
a part prints, warns of or raises is in a `text` block right after it, where `...` matches anything.

`python tests/examples/pages.py docs/start/tutorial.md` draws that page's pictures again.
"""

import contextlib
import doctest
import io
import re
import sys
import warnings
from pathlib import Path

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def output_of_part(code, names, expected):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(record=True) as issued,
    ):
        warnings.simplefilter("always")
        try:
            exec(code, names)
        except Exception as error:
            if type(error).__name__ not in expected:
                raise
            print(f"{type(error).__name__}: {error}")
        for warning in issued:
            if warning.category.__name__ in expected:
                print(f"{warning.category.__name__}: {warning.message}")
    return output.getvalue()


def run_page(page):
    """Raises `AssertionError` unless every example gives what the page shows."""
    text = page.read_text()
    blocks = list(BLOCK.finditer(text))
    if blocks[0][1].startswith(">>>"):
        assert all(block[1].startswith(">>>") for block in blocks)
        source = "\n".join(block[1] for block in blocks)
        test = doctest.DocTestParser().get_doctest(source, {}, page.name, str(page), 0)
        assert doctest.DocTestRunner(optionflags=FLAGS).run(test).failed == 0
        return
    names, mismatches = {"__name__": "__main__"}, []
    for block in blocks:
        # With the page's own line numbers, so that messages quote the right lines.
        line, expected = text.count("\n", 0, block.start(1)), block[2] or ""
        found = output_of_part(compile("\n" * line + block[1], page, "exec"), names, expected)
        if not doctest.OutputChecker().check_output(expected, found, FLAGS):
            mismatches.append(f"{page}:{line} shows\n{expected}\nbut gives\n{found}")
    assert not mismatches, "\n".join(mismatches)


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]]:
        with contextlib.chdir(path.parent):
            run_page(path)
