"""The way out of a refusal inside a package, which the user cannot edit."""

from pyjdiff._base.source import InPackage, Source, is_library_file


def _functions(source: Source | None) -> list[str]:
    """Those that can be given a rule. The first is the entry of the package at fault."""
    calls = source.calls if type(source) is InPackage else ()
    ranked = sorted(calls, key=lambda call: is_library_file(call.line[0]))
    return list(dict.fromkeys(f for call in ranked for f in call.functions))


def advice_for(source: Source | None) -> str:
    """Lines to add to a message. There are none for the user's own code."""
    if not (functions := _functions(source)):
        return ""
    f, *others = functions
    return (
        f"\nIf you cannot edit {f.partition('.')[0]}, give {f} a gradient from your own code:\n"
        f"    rule = pjd.custom_vjp({f})\n"
        "    rule.defvjp(forward, backward)\n"
        f"    pjd.replace({f}, rule)\n"
        "In place of `rule`, pjd.replace takes any function with the same arguments, "
        f"pjd.implicit(residual, {f}) if it solves an equation, or pjd.stop_gradient if its result "
        "is to be a constant." + f" It works on {' or '.join(others[:3])} too." * bool(others)
    )
