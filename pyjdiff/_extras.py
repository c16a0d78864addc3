"""Importing the packages that only some features need."""

import importlib
from typing import Any

from pyjdiff._errors import explain


def import_extra(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        cause = f"{feature} needs {package}, which cannot be imported ({error})."
        way_out = f'Install it: pip install {package}, or pip install "pyjdiff[{extra}]".'
        raise ImportError(explain(cause, way_out), name=package) from None
