"""Tell whether a classifier of T1-weighted scans sees the disease or the scanner."""

import pkgutil
from typing import TYPE_CHECKING, Any

from bids_cad.platforms import check_platform

if TYPE_CHECKING:
    from bids_cad.api import evaluate
    from bids_cad.inference.saved_model import load_model

__version__ = "0.1.0.dev0"
__all__ = ["__version__", "evaluate", "load_model"]

# Imported on first use, since `bids-cad --help` must not wait for the numerical libraries.
_MODULE_NAMES = {"evaluate": "bids_cad.api", "load_model": "bids_cad.inference.saved_model"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_platform()
    return pkgutil.resolve_name(f"{_MODULE_NAMES[name]}:{name}")
