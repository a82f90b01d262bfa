"""Which columns of the feature tables measure the brain, judged by their values and by the other columns.

A column that is wrongly taken for a feature gives a false signal. One that is wrongly left out costs a little
power, and is listed in columns.tsv. So a column needs evidence to be a feature.
"""

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.roles import Guess
from bids_cad.cohort.columns.vocabulary import DIGITS, Kind
from bids_cad.design_matrix import is_continuous

FEATURE_KINDS = (Kind.ANATOMY, Kind.MEASURE)
# So many columns of fractional numbers that differ only in their numbering are features, whatever their name.
MIN_SERIES_LENGTH = 5
MIN_UNKNOWN_SERIES_LENGTH = 3
# A column stands out if this share of the other candidates differ from it.
MAJORITY = 2 / 3
MAX_SCORE_LEVELS = 31
MAX_SCORE = 100
# With fewer rows, a measurement can be sorted, or take consecutive values, by chance.
MIN_ROWS_TO_JUDGE = 15
# Unknown columns are a table's features if they outnumber its recognized ones by this factor; or if there
# are this many, and they correlate this well with the recognized ones.
UNKNOWN_FACTOR = 4
MIN_BLOCK_SIZE = 8
MIN_BLOCK_CORRELATION = 0.4
MAX_BLOCK_SAMPLE = 200
# The median intracranial volume of a cohort in ml, and its coefficient of variation.
HEAD_SIZE_RANGE_ML = (1200, 1900)
HEAD_SIZE_VARIATION = (0.05, 0.2)
HEAD_SIZE_MARGIN = 1.1
# SynthSeg's quality scores are headed by the structures that they are about.
SYNTHSEG_QUALITY_HEADINGS = {"general white matter", "putamen+pallidum", "hippocampus+amygdala"}
COPY_CORRELATION = 0.9999
SERIES_REASON = "It is one of a numbered series of measurements."


def refine_guesses(
    numbers: pd.DataFrame, guesses: dict[str, Guess], table_names: dict[str, str], row_count: int
) -> dict[str, Guess]:
    """Return the guesses that the values overrule. Afterwards, a column of `FEATURE_KINDS` is a feature.

    `numbers` has the numeric columns of the feature tables, for evenly spaced rows out of `row_count`.
    `guesses` come from the names, and `table_names` gives each column's table.
    """
    refiner = _GuessRefiner(numbers, guesses, table_names, row_count)
    refiner.mark_synthseg_quality_scores()
    refiner.mark_long_series()
    # The candidates may be features. The values overrule only those whose names are not anatomical.
    is_candidate = refiner.has_kind(*FEATURE_KINDS, Kind.UNKNOWN)
    is_uncertain = is_candidate & ~refiner.has_kind(Kind.ANATOMY)
    is_uncertain &= ~refiner.mark_counters(is_uncertain)
    is_uncertain &= ~refiner.mark_scores(is_uncertain, is_candidate)
    is_isolated_integer = refiner.mark_isolated_integers(is_uncertain, is_candidate)
    is_uncertain &= ~is_isolated_integer
    if not any(guess.kind is Kind.HEAD_SIZE for guess in guesses.values()):
        is_uncertain &= ~refiner.mark_head_size(is_uncertain, is_candidate & ~is_isolated_integer)
    refiner.mark_short_series(is_uncertain)
    refiner.mark_by_table(is_uncertain)
    return refiner.refined_guesses


class _GuessRefiner:
    """The steps of `refine_guesses`, with the same arguments.

    Each mask is a boolean Series over the columns. A step changes only the columns in `is_uncertain`, if
    it takes that mask, and returns the mask of those that it changed, if a later step needs it.
    """

    def __init__(
        self, numbers: pd.DataFrame, guesses: dict[str, Guess], table_names: dict[str, str], row_count: int
    ) -> None:
        profile = _profile_columns(numbers, row_count)
        profile["table"] = profile.index.map(table_names)
        profile["kind"] = pd.Series({name: guesses[name].kind for name in numbers}, dtype=object)
        # The columns of a series are in one table, and their names differ only in their digits.
        series = profile.groupby([profile["table"], profile.index.str.replace(DIGITS, "#", regex=True)])
        self._series_length = series["kind"].transform("size")
        self._fractional_count = self._series_length - series["is_integer"].transform("sum")
        self._numbers = numbers
        self._profile = profile
        self.refined_guesses: dict[str, Guess] = {}

    def has_kind(self, *kinds: Kind) -> pd.Series:
        """Return the mask of the columns whose current guess is one of `kinds`."""
        return self._profile["kind"].isin(kinds)

    def mark_synthseg_quality_scores(self) -> None:
        """Mark every column of a table of SynthSeg's quality scores."""
        names_by_table = self._profile.groupby("table").groups
        tables = [table for table, names in names_by_table.items() if set(names) >= SYNTHSEG_QUALITY_HEADINGS]
        is_quality = self._profile["table"].isin(tables)
        self._overrule(is_quality, Kind.QUALITY, "It is one of SynthSeg's quality scores.")

    def mark_long_series(self) -> None:
        """Mark the fractional columns of a long numbered series as features, whatever their name."""
        is_in_series = (self._fractional_count >= MIN_SERIES_LENGTH) & ~self._profile["is_integer"]
        self._overrule(
            is_in_series & ~self.has_kind(*FEATURE_KINDS, Kind.HEAD_SIZE), Kind.MEASURE, SERIES_REASON
        )

    def mark_counters(self, is_uncertain: pd.Series) -> pd.Series:
        """Mark the columns of sorted or consecutive integers as IDs."""
        is_counter = is_uncertain & self._profile["is_counter"]
        return self._overrule(is_counter, Kind.ID, "Its values count up, as record numbers do.")

    def mark_scores(self, is_uncertain: pd.Series, is_candidate: pd.Series) -> pd.Series:
        """Mark the columns with a few small integers, if most candidates have many levels."""
        most_are_continuous = self._profile["level_count"][is_candidate].gt(MAX_SCORE_LEVELS).mean() > 0.5
        # A word such as "region" or "area" also names codes, but a small structure in a series is a feature.
        is_unexplained = self.has_kind(Kind.UNKNOWN) | (self._series_length < MIN_UNKNOWN_SERIES_LENGTH)
        is_score = is_uncertain & self._profile["is_score"] & is_unexplained & most_are_continuous
        reason = "It has a few small whole numbers, as a score or a code does."
        return self._overrule(is_score, Kind.UNKNOWN, reason)

    def mark_isolated_integers(self, is_uncertain: pd.Series, is_candidate: pd.Series) -> pd.Series:
        """Mark the integer columns whose series, or else whose fellow candidates, are mostly fractional."""
        is_integer = self._profile["is_integer"]
        differs_from_series = self._fractional_count >= MAJORITY * self._series_length
        differs_from_candidates = (
            self.has_kind(Kind.UNKNOWN)
            & (self._series_length < MIN_SERIES_LENGTH)
            & ((~is_integer[is_candidate]).mean() >= MAJORITY)
        )
        is_isolated = is_uncertain & is_integer & ~self._profile["is_mostly_zero"]
        is_isolated &= differs_from_series | differs_from_candidates
        reason = "It has whole numbers among fractional ones, as a score or a record number does."
        return self._overrule(is_isolated, Kind.UNKNOWN, reason)

    def mark_head_size(self, is_uncertain: pd.Series, is_compared: pd.Series) -> pd.Series:
        """Mark the column that is distributed as a head size, and exceeds the others in `is_compared`."""
        is_head_size = _find_head_size(self._profile[is_compared]).reindex(
            self._profile.index, fill_value=False
        )
        reason = "It is the largest volume, with the size and spread of a head."
        return self._overrule(is_uncertain & is_head_size, Kind.HEAD_SIZE, reason)

    def mark_short_series(self, is_uncertain: pd.Series) -> None:
        """Mark the unknown columns of a numbered series as features."""
        is_in_series = self._series_length >= MIN_UNKNOWN_SERIES_LENGTH
        self._overrule(is_uncertain & self.has_kind(Kind.UNKNOWN) & is_in_series, Kind.MEASURE, SERIES_REASON)

    def mark_by_table(self, is_uncertain: pd.Series) -> None:
        """Judge the head size ratios and the remaining unknown columns by the rest of their table."""
        for table in sorted(self._profile["table"].unique()):
            is_in_table = self._profile["table"].eq(table)
            recognized_names = self._profile.index[is_in_table & self.has_kind(*FEATURE_KINDS)]
            is_ratio = is_in_table & self.has_kind(Kind.HEAD_RATIO)
            if is_ratio.sum() > len(recognized_names):
                self._overrule(
                    is_ratio, Kind.MEASURE, "Most of its table's measures are ratios to the head size."
                )
            is_unknown = is_in_table & is_uncertain & self.has_kind(Kind.UNKNOWN)
            unknown_names = self._profile.index[is_unknown]
            clinical_count = (is_in_table & self.has_kind(Kind.CLINICAL, Kind.DEMOGRAPHIC)).sum()
            has_features_elsewhere = (~is_in_table & self.has_kind(*FEATURE_KINDS)).any()
            is_clinical_table = clinical_count >= len(unknown_names) and has_features_elsewhere
            if not is_clinical_table and _are_features(
                self._numbers[unknown_names], self._numbers[recognized_names]
            ):
                self._overrule(is_unknown, Kind.MEASURE, "It is a number, like most of its table.")
            else:
                self._overrule(is_unknown, Kind.UNKNOWN, "Its name is unlike those of the brain measures.")

    def _overrule(self, is_selected: pd.Series, kind: Kind, reason: str) -> pd.Series:
        self._profile.loc[is_selected, "kind"] = kind
        self.refined_guesses |= dict.fromkeys(self._profile.index[is_selected], Guess(kind, reason))
        return is_selected


def _profile_columns(numbers: pd.DataFrame, row_count: int) -> pd.DataFrame:
    """Return a row of statistics for each column of `numbers`, which samples a table of `row_count` rows."""
    values = numbers.to_numpy(float)
    is_observed = ~np.isnan(values)
    observed_count = is_observed.sum(0)
    level_count = 1 + (np.diff(np.sort(values, axis=0), axis=0) > 0).sum(0)
    # Half points count as whole numbers, since clinical scales have them.
    is_integer = ((2 * values) % 1 == 0).sum(0) == observed_count
    steps = np.diff(values, axis=0)
    is_sorted = np.maximum((steps > 0).mean(0), (steps < 0).mean(0)) > 0.9 if len(steps) else False
    is_consecutive = np.nanmax(values, axis=0) - np.nanmin(values, axis=0) < 1.5 * row_count
    is_distinct = (level_count == observed_count) & (observed_count >= MIN_ROWS_TO_JUDGE)
    is_mostly_zero = (values == 0).sum(0) > observed_count / 2
    is_small = np.nanmax(np.abs(values), axis=0) <= MAX_SCORE
    return pd.DataFrame(
        {
            "median": np.nanmedian(values, axis=0),
            "sd": np.nanstd(values, axis=0),
            "level_count": level_count,
            "is_integer": is_integer,
            "is_mostly_zero": is_mostly_zero & ~(is_small & (level_count > 1)),
            "is_counter": is_integer & is_distinct & (is_sorted | is_consecutive),
            "is_score": is_integer & is_small & (level_count > 1) & (level_count <= MAX_SCORE_LEVELS),
        },
        numbers.columns,
    )


def _find_head_size(profile: pd.DataFrame) -> pd.Series:
    """Return the mask of the rows of `profile` that fit a head size, in ml or mm3, and exceed all others."""
    median = profile["median"]
    second_largest = median.nlargest(2).min()
    has_size = median.between(*HEAD_SIZE_RANGE_ML) | (median / 1000).between(*HEAD_SIZE_RANGE_ML)
    return (
        has_size
        & (profile["sd"] / median).between(*HEAD_SIZE_VARIATION)
        & (median > HEAD_SIZE_MARGIN * second_largest)
    )


def _are_features(unknown: pd.DataFrame, recognized: pd.DataFrame) -> bool:
    """Return whether the `unknown` columns far outnumber the `recognized` ones, or correlate with them."""
    unknown_count = unknown.shape[1]
    if unknown_count >= UNKNOWN_FACTOR * recognized.shape[1]:
        return True
    if unknown_count < MIN_BLOCK_SIZE:
        return False
    correlations = _correlate(unknown.iloc[:, :MAX_BLOCK_SAMPLE], recognized.iloc[:, :MAX_BLOCK_SAMPLE])
    return bool(np.median(np.abs(correlations).max(1)) >= MIN_BLOCK_CORRELATION)


def _correlate(first: pd.DataFrame, second: pd.DataFrame) -> np.ndarray:
    """Return Pearson's r of each column of `first` with each of `second`, over the rows that both have."""
    (x, x_mask), (y, y_mask) = (
        ((table - table.mean()).fillna(0).to_numpy(float), table.notna().to_numpy(float))
        for table in (first, second)
    )
    count = np.maximum(x_mask.T @ y_mask, 1)
    x_sum = x.T @ y_mask
    y_sum = x_mask.T @ y
    variances = ((x**2).T @ y_mask - x_sum**2 / count) * (x_mask.T @ y**2 - y_sum**2 / count)
    covariance = x.T @ y - x_sum * y_sum / count
    return np.divide(
        covariance, np.sqrt(np.abs(variances)), out=np.zeros_like(count), where=(variances > 0) & (count > 3)
    )


def find_copies(features: pd.DataFrame, variables: pd.DataFrame) -> dict[str, str]:
    """Return the columns of `features` that only restate one of `variables`, each with that variable's name.

    A copy may have other units or other codes, or be the reciprocal, as a scaling factor is of the head size.
    """
    copies: dict[str, str] = {}
    varying = features.loc[:, features.max() > features.min()]
    for name, values in variables.loc[:, variables.nunique() > 1].items():
        if is_continuous(values):
            forms = pd.DataFrame({"value": values, "reciprocal": 1 / values.where(values != 0)})
            is_copy = np.abs(_correlate(varying, forms)).max(1) > COPY_CORRELATION
        elif values.nunique() <= len(values) / 2:
            levels = varying.groupby(values)
            is_copy = ~(levels.max() > levels.min()).any().to_numpy()
        else:
            continue
        copies = dict.fromkeys(varying.columns[is_copy], str(name)) | copies
    return copies
