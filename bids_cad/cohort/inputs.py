"""Everything that is read before any scan is selected or processed."""

from dataclasses import dataclass

from bids_cad.cohort.columns.variables import Variables
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.sources import Sources
from bids_cad.cohort.statuses import Exclusion
from bids_cad.config import Settings


@dataclass(frozen=True)
class CohortRules:
    """The ways in which the kind of analysis changes how its cohort is built."""

    matches_by_default: bool = False
    """Without --match, controls are matched on age and sex, as far as those columns exist."""
    adds_confounds: bool = True
    """Without --confounds, the confounds that the screen finds are balanced."""
    keeps_all_features: bool = False
    """No feature is dropped as a copy of another variable, since a saved model may require it."""


@dataclass(frozen=True)
class CohortInputs:
    """The settings and the tables from which a cohort is selected."""

    settings: Settings
    """With the registration backend, and any saved model's options, filled in."""
    sources: Sources
    variables: Variables
    rules: CohortRules
    overrides: dict[Scan, Exclusion | None]
    """The scans in --qc-override: the exclusion of each that fails, and None for each that passes."""
