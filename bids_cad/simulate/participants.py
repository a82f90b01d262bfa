"""Draw the participants of a simulated study: their age, sex, site and diagnosis."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import SEX_NAMES
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.scans.discovery import Scan, find_scans
from bids_cad.cohort.tables.values import to_numbers
from bids_cad.config import ScanFilter
from bids_cad.errors import UsageError
from bids_cad.simulate.config import SimulationConfig

AGE_RANGE = (50, 85)
# The assumed age of a source head whose real age is unknown.
BASELINE_AGE = 50
# The variants of each subtype of the disease.
SUBTYPES = (("medial-temporal",), ("cortical",), ("left", "right"))


@dataclass(frozen=True)
class Participant:
    """A participant at the time of one scan. `site` is a 0-based index, and `source` a real head's image."""

    index: int
    """The 0-based position in the study, which seeds the participant's anatomy."""
    participant_id: str
    age: float
    sex: str
    site: int
    severity: float
    """0 for a control, and about 1 for a patient."""
    years_to_add: float
    """Years of age-related atrophy to apply. It is 0 for a real head of known age."""
    source: Path | None
    day: int | None = None
    """In a longitudinal study, the days from the first visit to this scan."""
    subtype: str = SUBTYPES[0][0]
    """The variant in `SUBTYPES` that the participant has, or would have as a patient."""

    @property
    def session_id(self) -> str | None:
        """The BIDS session of the scan, or None in a cross-sectional study."""
        return None if self.day is None else f"ses-d{self.day:04}"


def compute_site_position(site: int | np.ndarray, site_count: int) -> float | np.ndarray:
    """Map the index `site` linearly to [-0.5, 0.5], from the first to the last of `site_count` sites."""
    return (site - (site_count - 1) / 2) / max(site_count - 1, 1)


def list_source_heads(root: Path) -> list[Scan]:
    """Return the first scan of each participant in the BIDS dataset `root`.

    Each head is used only once, because a copy in another fold would leak information.
    """
    first_scans = {scan.subject: scan for scan in reversed(find_scans(root, ScanFilter()))}
    return list(first_scans.values())[::-1]


def draw_participants(config: SimulationConfig) -> list[Participant]:
    """Return the participants of the study `config` at baseline."""
    participant_count = config.participants
    rng = np.random.default_rng([config.seed, 0])
    age = rng.uniform(*AGE_RANGE, participant_count).round(1)
    sex = rng.permutation(np.resize(["F", "M"], participant_count)).astype(object)
    site_noise = rng.normal(size=participant_count)
    disease_ranks = rng.random(participant_count)
    severity = rng.uniform(-1, 1, participant_count)
    years = age - BASELINE_AGE
    sources: list[Path | None] = [None] * participant_count
    if config.source:
        heads = list_source_heads(config.source)
        if participant_count > len(heads):
            raise UsageError(
                f"--participants is {participant_count}, but {config.source} has only {len(heads)}."
            )
        heads = [heads[i] for i in sorted(rng.permutation(len(heads))[:participant_count])]
        real_age, real_sex = _read_age_and_sex(config.source, heads)
        years = np.where(real_age.isna(), years, 0)
        age = np.where(real_age.isna(), age, real_age)
        sex = np.where(real_sex.isna(), sex, real_sex)
        sources = [config.source / head.path for head in heads]

    site = _assign_sites(age, site_noise, config)
    is_patient = np.zeros(participant_count, bool)
    for site_index in range(config.sites):
        site_rows = np.flatnonzero(site == site_index)
        prevalence = np.clip(
            config.prevalence + config.site_prevalence * compute_site_position(site_index, config.sites), 0, 1
        )
        is_patient[site_rows[np.argsort(disease_ranks[site_rows])[: round(prevalence * len(site_rows))]]] = (
            True
        )
    severity = is_patient * (1 + config.disease_spread * severity)
    subtypes = _draw_subtypes(is_patient, config)
    digit_count = max(len(str(participant_count)), 3)
    return [
        Participant(
            i,
            f"sub-{i + 1:0{digit_count}}",
            age[i],
            sex[i],
            int(site[i]),
            severity[i],
            years[i],
            sources[i],
            subtype=subtypes[i],
        )
        for i in range(participant_count)
    ]


def _draw_subtypes(is_patient: np.ndarray, config: SimulationConfig) -> list[str]:
    """Return a variant for each participant. The patients are divided evenly among the subtypes."""
    order = np.lexsort([np.random.default_rng([config.seed, 7]).random(len(is_patient)), ~is_patient])
    subtypes = []
    for rank in np.argsort(order):
        cycle, index = divmod(rank, config.subtypes)
        subtypes.append(SUBTYPES[index][cycle % len(SUBTYPES[index])])
    return subtypes


def _read_age_and_sex(root: Path, heads: list[Scan]) -> tuple[pd.Series, pd.Series]:
    unknown = pd.Series(np.nan, range(len(heads)))
    if not (root / "participants.tsv").exists():
        return unknown, unknown
    table = Phenotypes(root, heads)
    age_column = table.find_column("age")
    sex_column = table.find_column(*SEX_NAMES)
    return (
        to_numbers(table.get_cells(age_column), positive=True) if age_column else unknown,
        table.get_categories(sex_column) if sex_column else unknown,
    )


def _assign_sites(age: np.ndarray, noise: np.ndarray, config: SimulationConfig) -> np.ndarray:
    """Return site indices that split the participants evenly, in the order of a mix of `age` and `noise`.

    The weight of age is the one whose age difference between sites is nearest to `config.site_age`.
    """
    z = (age - age.mean()) / (age.std() or 1)

    def partition_participants(age_weight: float) -> np.ndarray:
        return (
            np.argsort(np.argsort(age_weight * z + (1 - abs(age_weight)) * noise)) * config.sites // len(age)
        )

    def compute_age_error(site: np.ndarray) -> float:
        return abs(age[site == config.sites - 1].mean() - age[site == 0].mean() - config.site_age)

    return min(map(partition_participants, np.linspace(-0.3, 1, 131)), key=compute_age_error)
