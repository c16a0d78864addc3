"""Julia's Pkg and Downloads need a newer OpenSSL than many a Python has loaded before them."""

import re

_NEEDED = (3, 5)
_FAILURE = re.compile(
    r"could not load library.*\n.*lib(ssl|crypto)\.so.*(OPENSSL_|undefined symbol)"
)
WAY_OUT = (
    "Add packages in another process, by `pyjdiff julia --project=FOLDER` and then `] add NAME`, "
    "and call pjd.julia.activate(FOLDER) here. Packages that themselves load Pkg or Downloads "
    "need a Python with OpenSSL 3.5 or later, such as conda-forge's."
)


def version() -> tuple[int, ...] | None:
    try:
        import ssl
    except ImportError:
        return None
    return ssl.OPENSSL_VERSION_INFO[:2]


def is_too_old() -> bool:
    return (version() or _NEEDED) < _NEEDED


def advice_on(message: str) -> str:
    """What to add to an error from Julia, if that is its cause."""
    if not _FAILURE.search(message):
        return ""
    cause = "Python has loaded an OpenSSL that is too old for Julia's Pkg and Downloads."
    return f"\n{cause} {WAY_OUT}"
