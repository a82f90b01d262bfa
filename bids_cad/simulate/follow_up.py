"""Longitudinal studies: clinical visits, scans on later days, conversion to disease and scanner changes."""

import dataclasses

import numpy as np
import pandas as pd

from bids_cad.cohort.tables.ages import DAYS_PER_YEAR
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.participants import Participant

VISIT_SD_DAYS = 20
MAX_SCAN_DELAY_DAYS = 90
MISSED_VISIT_PROBABILITY = 0.1
# After this many years, a patient's clinical dementia rating (CDR) goes from 0.5 to 1.
VERY_MILD_YEARS = 2


def get_field_strength(site: int, config: SimulationConfig) -> float:
    """Return the field strength in tesla of the site with the 0-based index `site`."""
    return 1.5 if site == 0 and config.sites > 1 else 3


def simulate_follow_up(
    participants: list[Participant], config: SimulationConfig
) -> tuple[list[Participant], pd.DataFrame]:
    """Return the state of each of `participants` at each scan, and the table of clinical visits."""
    scans = []
    visits = []
    years = np.arange(config.visits)
    for participant in participants:
        rng = np.random.default_rng([config.seed, 3, participant.index])
        jitter_days = (years > 0) * rng.normal(0, VISIT_SD_DAYS, len(years))
        visit_days = (years * DAYS_PER_YEAR + jitter_days).astype(int)
        scan_days = visit_days + rng.integers(1, MAX_SCAN_DELAY_DAYS, len(years))
        is_converter, changes_site = rng.random(2) < (config.converters, config.scanner_changes)
        conversion_year, site_change_year = rng.integers(1, len(years), 2)
        severity = 1 + config.disease_spread * rng.uniform(-1, 1)
        onset_year = 0 if participant.severity else conversion_year if is_converter else np.inf
        for year, is_missed in enumerate(rng.random(len(years)) < MISSED_VISIT_PROBABILITY):
            cdr = 0 if year < onset_year else 0.5 if year < onset_year + VERY_MILD_YEARS else 1
            if not (is_missed and year):
                visits.append((participant.participant_id, f"visit{year + 1}", visit_days[year], cdr))
            elapsed_years = scan_days[year] / DAYS_PER_YEAR
            changes = {
                "age": round(participant.age + elapsed_years, 2),
                "years_to_add": participant.years_to_add + elapsed_years,
                "site": int(participant.site + (changes_site and year >= site_change_year)) % config.sites,
                "severity": (participant.severity or severity) * (year >= onset_year),
                "day": int(scan_days[year]),
            }
            scans.append(dataclasses.replace(participant, **changes))
    return scans, pd.DataFrame(visits, columns=["participant_id", "visit_id", "days", "cdr"])
