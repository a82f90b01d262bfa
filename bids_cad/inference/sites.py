"""The calibration of new sites: which controls it takes, and the file that it is kept in."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.design_matrix import SITE
from bids_cad.errors import UsageError
from bids_cad.inference.metadata import map_to_known_levels
from bids_cad.persistence.archive import read_about, read_content, write_archive
from bids_cad.persistence.codec import Codec

KIND = "calibration"
# The gain levels off well before this, and the other controls are worth more in a validation.
MAX_CONTROL_COUNT = 30


@dataclass(frozen=True)
class SiteCalibration:
    """The terms of new sites, for the model whose checksum is `model_sha256`."""

    model_sha256: str
    controls: dict[str, list[str]] = field(default_factory=dict)
    """The IDs of each site's calibration controls. No later run may count them either."""
    terms: dict[str, Any] = field(default_factory=dict)
    """The `SiteTerms` of each bundle of the model, and under `norms` its `NormativeSiteTerms`."""
    families: list[str] = field(default_factory=list)
    """The family IDs of the controls. No later run may count their relatives."""

    @classmethod
    def read(cls, directory: Path | None, model_sha256: str) -> SiteCalibration:
        """Read the calibration in `directory`, which must be for `model_sha256`. None gives an empty one."""
        if directory is None:
            return cls(model_sha256)
        calibration, _ = read_about(directory, KIND, METADATA_CODEC)
        if calibration.model_sha256 != model_sha256:
            raise UsageError(f"The calibration in {directory} was made for another model.")
        return dataclasses.replace(calibration, terms=read_content(directory, KIND))

    def write(self, directory: Path) -> None:
        """Write the calibration to `directory`."""
        metadata = {key: getattr(self, attribute) for key, attribute in METADATA_CODEC.attributes.items()}
        write_archive(directory, KIND, metadata, self.terms)

    def map_sites(self, confounds: pd.DataFrame) -> pd.DataFrame:
        """Return `confounds` with each calibrated site spelled as it was in the calibration."""
        return confounds.assign(site=map_to_known_levels(confounds[SITE], self.controls))

    def find_controls(self, sites: pd.Series, participant_ids: pd.Series) -> np.ndarray:
        """Return which of `participant_ids` calibrated their site in `sites`."""
        pairs = zip(sites, participant_ids, strict=True)
        return np.array([participant_id in self.controls.get(site, ()) for site, participant_id in pairs])


# The terms are the archive's content.
METADATA_CODEC = Codec(
    KIND, SiteCalibration, {"model_sha256": "model_sha256", "controls": "controls", "families": "families"}
)


def draw_controls(
    sites: pd.Series, labels: pd.Series, count: int | None, seed: int, groups: pd.Series | None = None
) -> pd.Index:
    """Return the indices of `count` controls of each site: by default half, or all if the rest have no label.

    `labels` is 0 for a control, 1 for any other labelled participant, and NaN for the rest.

    The controls of a site that share a value of `groups` are drawn together, which may exceed `count`.
    """
    groups = labels.index.to_series() if groups is None else groups
    drawn_indices: list[int] = []
    for _, site_labels in labels.groupby(sites):
        controls = site_labels.index[site_labels == 0]
        is_reference = site_labels.hasnans and not (site_labels == 1).any()
        default_count = len(controls) if is_reference else min(len(controls) // 2, MAX_CONTROL_COUNT)
        shuffled = groups[np.random.default_rng(seed).permutation(controls)]
        sizes = shuffled.groupby(shuffled, sort=False).size()
        families = sizes.index[sizes.cumsum() - sizes < (default_count if count is None else count)]
        drawn_indices += shuffled.index[shuffled.isin(families)].tolist()
    return pd.Index(sorted(drawn_indices))
