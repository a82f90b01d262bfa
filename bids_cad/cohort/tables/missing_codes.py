"""Recognize numbers such as 999 and -1 that stand for a missing value.

A number is a code only if it is a conventional one and is far from the rest of its column. A volume of 999
among others of that size, or a z-score of -1, is a measurement.
"""

import numpy as np

NINES = [10**digits - 1 for digits in range(2, 9)]
LARGE_CODES = [*NINES, 777, 888, 998, 7777, 8888, 9998, 99.9, 99.99, 999.9, 999.99, 9999.9]
CODES = np.array([*LARGE_CODES, *(-code for code in LARGE_CODES), -1, -9])
CODE_SET = frozenset(CODES.tolist())
# With fewer distinct values, the observed range of a column is not a reliable bound.
MIN_DISTINCT_COUNT = 8


def find_missing_codes(numbers: np.ndarray, name: str = "") -> np.ndarray:
    """Return a mask of the missing-value codes in `numbers`, the values of the column `name`."""
    # Most columns have no candidate, and a set lookup is faster than np.isin on a short one.
    if CODE_SET.isdisjoint(numbers.tolist()):
        return np.zeros(len(numbers), bool)
    is_candidate = np.isin(numbers, CODES)
    measurements = numbers[~is_candidate & ~np.isnan(numbers)]
    is_thickness = "thick" in name.casefold()
    codes = [code for code in np.unique(numbers[is_candidate]) if _is_code(code, measurements, is_thickness)]
    return np.isin(numbers, codes)


def _is_code(code: float, measurements: np.ndarray, is_thickness: bool) -> bool:
    """Return whether `code` is implausibly far from `measurements`, the column's other values."""
    if not measurements.any():
        return code <= -999 or (is_thickness and abs(code) >= 99)
    minimum = measurements.min()
    maximum = measurements.max()
    distinct_count = len(np.unique(measurements))
    if code > 0:
        if distinct_count < MIN_DISTINCT_COUNT:
            return code > 10 * max(maximum, -minimum)
        # An age or a percentage can be 99.
        return (
            code > 4 * max(maximum, -minimum)
            if code < 100
            else code > max(maximum + (maximum - minimum), 1.5 * maximum)
        )
    if code <= -99:
        return code < 3 * min(minimum, 0)
    # A scale from -1 to 1, such as handedness, may have no other negative value.
    if minimum < 0 or maximum == -code or distinct_count < (1 if is_thickness else MIN_DISTINCT_COUNT):
        return False
    return (minimum > 0 and minimum - code > (maximum - minimum) / 2) or np.median(measurements) > -20 * code


def list_ordinary_integers(numbers: np.ndarray) -> list[float]:
    """Return the conventional codes that occur in `numbers` about as often as the adjacent integers.

    `numbers` holds a whole table. Among thousands of count columns, some have such a value by chance.
    """
    ordinary_integers = []
    for code in np.unique(numbers[np.isin(numbers, CODES)]):
        nearby_numbers = numbers[np.abs(numbers - code) <= 5]
        code_count = np.sum(nearby_numbers == code)
        neighbour_count = np.sum(nearby_numbers == np.round(nearby_numbers)) - code_count
        if code > 0 and neighbour_count >= max(3 * code_count, 10):
            ordinary_integers.append(code)
    return ordinary_integers
