"""The parameters of a simulation."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bids_cad.errors import UsageError


def _define_option(default: float, minimum: float, maximum: float, help_text: str) -> Any:
    return dataclasses.field(
        default=default, metadata={"minimum": minimum, "maximum": maximum, "help": help_text}
    )


@dataclass(frozen=True)
class SimulationConfig:
    """Each numeric field is the command-line option of the same name, and a key in options.json."""

    participants: int = _define_option(
        60, 1, 9999, "number of participants; with --from, at most one per real head"
    )
    sites: int = _define_option(3, 1, 99, "number of sites")
    seed: int = _define_option(0, 0, 2**31 - 1, "a seed gives the same participants for all effect sizes")
    voxel_size: float = _define_option(2.0, 0.7, 3, "in mm; real heads keep their own")
    anatomy: float = _define_option(
        1.0, 0, 2, "scale of individual variation in shape and size; real heads keep their own"
    )
    sex_head_size: float = _define_option(
        0.1, 0, 0.3, "relative excess of male head volume; real heads keep their own"
    )
    age_atrophy: float = _define_option(
        0.02, 0, 0.04, "fraction of grey matter lost per decade; ventricles grow six times as fast"
    )
    disease_atrophy: float = _define_option(
        0.15, 0, 0.4, "fraction of medial temporal volume lost in patients"
    )
    disease_ventricles: float = _define_option(0.3, 0, 1, "relative growth of patients' ventricles")
    disease_spread: float = _define_option(
        0.25, 0, 0.9, "half-width of the uniform distribution of severity around 1"
    )
    subtypes: int = _define_option(
        1, 1, 3, "subtypes of the disease: 1 is medial temporal, 2 adds cortical, 3 adds one-sided"
    )
    prevalence: float = _define_option(0.5, 0, 1, "fraction of patients")
    site_prevalence: float = _define_option(
        0.4, 0, 1, "difference in prevalence between the last and the first site"
    )
    site_age: float = _define_option(
        8.0, 0, 40, "difference in mean age between those sites, in years, as far as the ages allow"
    )
    site_contrast: float = _define_option(
        0.3, 0, 1, "difference between those sites in the log of the intensity exponent"
    )
    site_bias: float = _define_option(
        0.1, 0, 0.3, "the standard deviation of the log of each site's bias field"
    )
    site_noise: float = _define_option(
        0.5, 0, 2, "difference in noise between those sites, relative to the mean noise"
    )
    noise: float = _define_option(0.025, 0, 0.2, "mean noise SD, as a fraction of white matter intensity")
    motion: float = _define_option(0.0, 0, 5, "mean head motion during a scan, in mm")
    disease_motion: float = _define_option(0.0, 0, 5, "patients' additional mean head motion, in mm")
    lesions: float = _define_option(0.0, 0, 50, "mean volume of white matter lesions, in ml")
    disease_lesions: float = _define_option(0.0, 0, 50, "patients' additional mean lesion volume, in ml")
    visits: int = _define_option(1, 1, 20, "yearly clinical visits, each with a scan some weeks later")
    converters: float = _define_option(0.25, 0, 1, "with visits, fraction of controls who become patients")
    scanner_changes: float = _define_option(
        0.25, 0, 1, "with visits, fraction of participants who move to the next site"
    )
    source: Path | None = None
    """A BIDS dataset of real heads, to use instead of the template."""

    def __post_init__(self) -> None:
        for field in list_numeric_fields():
            value = getattr(self, field.name)
            minimum = field.metadata["minimum"]
            maximum = field.metadata["maximum"]
            if not minimum <= value <= maximum:
                raise UsageError(f"{format_flag(field)} must be from {minimum} to {maximum}, not {value}.")
        if self.sites > self.participants:
            raise UsageError(f"--sites ({self.sites}) cannot exceed --participants ({self.participants}).")

    def get_numeric_options(self) -> dict[str, float]:
        """Return the value of each numeric field, by name."""
        return {field.name: getattr(self, field.name) for field in list_numeric_fields()}


def list_numeric_fields() -> list[dataclasses.Field]:
    """Return the fields of `SimulationConfig` that have a range and a help text."""
    return [field for field in dataclasses.fields(SimulationConfig) if field.metadata]


def format_flag(field: dataclasses.Field) -> str:
    """Return the command-line flag of `field`, such as --site-age for site_age."""
    return "--" + field.name.replace("_", "-")
