"""Processing of one scan: conforming, skull stripping, registration, segmentation, volumes and QC."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bids_cad.anatomy.registration import Registration, register

__all__ = ["Registration", "register"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the torch kernels in this package load without nibabel.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.registration:{name}")
