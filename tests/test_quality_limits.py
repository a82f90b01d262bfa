"""Both sides of every quality control limit, against the values that docs/quality.md states."""

import math

import pytest

from bids_cad.anatomy.limits import LIMITS, find_qc_failures

PASSING_MEASURES = {
    "coverage": 1.0,
    "cut_area_mm2": 200.0,
    "turn_degrees": 10.0,
    "grey_to_white": 0.7,
    "enhancement": 0.8,
    "mass_asymmetry": 0.25,
    "cyst_asymmetry": 0.05,
    "template_correlation": 0.9,
    "folded_voxels": 0,
    "contrast_to_noise": 5.0,
    "brain_ml": 1200.0,
    "grey_matter_share": 0.55,
    "brain_to_etiv": 0.8,
}
# An area, an angle, an intensity and a count cannot be negative, so their lower limit is 0.
EXPECTED_RANGES = {
    "coverage": (0.985, math.inf),
    "cut_area_mm2": (0, 2500),
    "turn_degrees": (0, 75),
    "grey_to_white": (0, 0.96),
    "enhancement": (0, 1.1),
    "mass_asymmetry": (0, 0.5),
    "cyst_asymmetry": (0, 0.4),
    "template_correlation": (0.8, math.inf),
    "folded_voxels": (0, 0),
    "contrast_to_noise": (2, math.inf),
    "brain_ml": (550, 2000),
    "grey_matter_share": (0.3, 0.8),
    "brain_to_etiv": (0.45, 0.95),
}
EXPECTED_RANGES_BY_ENGINE = {
    "torch": EXPECTED_RANGES,
    "fsl": EXPECTED_RANGES | {"template_correlation": (0.5, math.inf)},
}
RANGE_CASES = [
    (engine, name, low, high)
    for engine, ranges in EXPECTED_RANGES_BY_ENGINE.items()
    for name, (low, high) in ranges.items()
]


def find_failures_with_value(name, value, engine="torch"):
    return find_qc_failures(PASSING_MEASURES | {name: value}, engine)


def test_every_limit_has_an_expected_range():
    assert set(LIMITS) == set(EXPECTED_RANGES)


@pytest.mark.parametrize(("engine", "name", "low", "high"), RANGE_CASES)
def test_values_at_the_limits_pass(engine, name, low, high):
    assert find_failures_with_value(name, low, engine) == []
    assert find_failures_with_value(name, high, engine) == []


@pytest.mark.parametrize(("engine", "name", "low"), [case[:3] for case in RANGE_CASES])
def test_a_value_just_below_the_lower_limit_fails(engine, name, low):
    (reason,) = find_failures_with_value(name, math.nextafter(low, -math.inf), engine)
    assert f"({name} is " in reason
    assert reason.endswith(f"under {low}).")


@pytest.mark.parametrize(
    ("engine", "name", "high"),
    [(engine, name, high) for engine, name, _, high in RANGE_CASES if math.isfinite(high)],
)
def test_a_value_just_above_the_upper_limit_fails(engine, name, high):
    (reason,) = find_failures_with_value(name, math.nextafter(high, math.inf), engine)
    assert f"({name} is " in reason
    assert reason.endswith(f"over {high}).")


@pytest.mark.parametrize(
    ("name", "value"), [("grey_to_white", 1.4), ("coverage", 0.9), ("cut_area_mm2", 9000)]
)
def test_a_wrong_contrast_or_a_cut_is_not_also_called_enhancement_or_a_mass(name, value):
    side_effects = {"enhancement": 2.6, "mass_asymmetry": 0.6, "cyst_asymmetry": 0.6}
    (reason,) = find_qc_failures(PASSING_MEASURES | side_effects | {name: value})
    assert f"({name} is " in reason


def test_an_unmeasured_value_passes():
    """A skull-stripped scan has no eTIV."""
    assert find_failures_with_value("brain_to_etiv", math.nan) == []
