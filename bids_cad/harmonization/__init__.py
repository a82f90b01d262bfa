"""Remove the effects of site and other confounds from features, whether regional measures or voxels."""

from bids_cad.harmonization.base import Harmonizer, Unadjusted
from bids_cad.harmonization.combat import ComBat, ComBatGam, CovBat
from bids_cad.harmonization.glm import Glm, GlmMad
from bids_cad.harmonization.shrink import Shrink
from bids_cad.harmonization.transformer import HarmonizingTransformer

HARMONIZERS: dict[str, type[Harmonizer]] = {
    "none": Unadjusted,
    "glm": Glm,
    "glm-mad": GlmMad,
    "combat": ComBat,
    "combat-gam": ComBatGam,
    "covbat": CovBat,
    "shrink": Shrink,
}

__all__ = [
    "HARMONIZERS",
    "ComBat",
    "ComBatGam",
    "CovBat",
    "Glm",
    "GlmMad",
    "Harmonizer",
    "HarmonizingTransformer",
    "Shrink",
    "Unadjusted",
]
