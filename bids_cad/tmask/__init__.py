"""Voxel-wise t-tests between cases and controls (Messina et al. 2021)."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bids_cad.tmask.images import t_map

__all__ = ["t_map"]


def __getattr__(name: str) -> Any:
    # The import is lazy, so that `smoothing` and `statistic` can be imported without nibabel.
    if name == "t_map":
        from bids_cad.tmask.images import t_map

        return t_map
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
