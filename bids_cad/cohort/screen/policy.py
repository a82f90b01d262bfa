"""Screen the unused columns of a cohort, and decide what becomes of each confound that is found."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.catalog import ColumnCatalog
from bids_cad.cohort.columns.confounds import read_categories
from bids_cad.cohort.columns.names import ETIV
from bids_cad.cohort.columns.patterns import match_patterns
from bids_cad.cohort.columns.roles import Assignment, InputColumn, Role
from bids_cad.cohort.columns.variables import RESERVED, Variables
from bids_cad.cohort.columns.vocabulary import Kind
from bids_cad.cohort.families import drop_placeholders
from bids_cad.cohort.phenotypes.visits import to_days
from bids_cad.cohort.screen.acquisition import find_related_measures, select_testable_measures
from bids_cad.cohort.screen.search import (
    NUISANCE_KINDS,
    SCANNER_KINDS,
    Candidate,
    ScreenResult,
    Target,
    find_family_columns,
    screen_confounds,
)
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import is_date, parse_number
from bids_cad.design_matrix import SITE, is_age, is_continuous
from bids_cad.errors import BadDataError

log = logging.getLogger(__name__)
# Balancing one of these would remove the disease.
UNSCREENED_REASONS = {
    Kind.CLINICAL: "It may be a consequence of the disease, so it is not balanced.",
    Kind.ANATOMY: "The disease may change it, so it is not balanced.",
    Kind.HEAD_RATIO: "The disease may change it, so it is not balanced.",
}
# A saved model cannot ask new participants for a record number, or for a date within the training range.
SERIAL_KINDS = (Kind.ID, Kind.TIME)
# Whole numbers of any other kind may be codes.
QUANTITY_KINDS = (Kind.AGE, Kind.HEAD_SIZE, Kind.QUALITY, Kind.SCORE)
# An unnamed category with more levels than this is modelled as a site is.
MAX_CONFOUND_LEVELS = 5
MIN_NUMERIC_SHARE = 0.9


@dataclass
class Screening:
    """What the screen found. Each series has a value for each screened scan, by its row in the table."""

    site_parts: dict[str, pd.Series] = field(default_factory=dict)
    confounds: dict[str, pd.Series] = field(default_factory=dict)
    omitted: dict[str, pd.Series] = field(default_factory=dict)
    """Confounds that are not balanced in the headline score. A signal must survive balancing them."""
    suspects: dict[str, pd.Series] = field(default_factory=dict)
    """Columns that may be confounds. A signal that mostly goes when they are balanced is inconclusive."""
    families: dict[str, pd.Series] = field(default_factory=dict)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    measured_columns: list[InputColumn] = field(default_factory=list)
    """The screened measures of the acquisition, which are in no table."""


def screen_columns(
    variables: Variables,
    features: pd.DataFrame,
    confounds: pd.DataFrame,
    measured_etiv: pd.Series,
    acquisition: pd.DataFrame,
    can_add_confounds: bool,
    can_add_site: bool,
) -> Screening:
    """Screen the columns that `variables` leaves unused, on the scans in the index of `confounds`.

    `features`, `measured_etiv` and the measures of the `acquisition` have the same rows. Without
    `can_add_confounds`, every confound that is found is omitted. Without `can_add_site`, none joins the site.
    """
    screen = _ColumnScreen(variables, features, confounds)
    candidates = screen.list_candidates(measured_etiv)
    if screen.labels.nunique() < 2:
        return screen.screening
    if variables.columns.family is None:
        screen.find_families(candidates)
    candidates = screen.select_possible_confounds(candidates)
    candidates_by_name = {candidate.name: candidate for candidate in candidates}
    result = screen.test_confounds(candidates)
    for name, reason in result.reasons.items():
        screen.add_reason(name, reason)
    for name, index in result.suspects.items():
        screen.add_suspect(name, candidates_by_name[name].readings[index], result.reasons[name])
    for name, index in result.confounds.items():
        screen.add_confound(
            candidates_by_name[name], index, result.reasons[name], can_add_confounds, can_add_site
        )
    for name, index in result.presumed.items():
        screen.add_confound(
            candidates_by_name[name], index, result.reasons[name], can_add_confounds=False, can_add_site=False
        )
    screen.test_acquisition(acquisition)
    return screen.screening


class _ColumnScreen:
    """The steps of `screen_columns`, with the same arguments. They record their findings in `screening`."""

    def __init__(self, variables: Variables, features: pd.DataFrame, confounds: pd.DataFrame) -> None:
        self._variables = variables
        self._features = features
        self._confounds = confounds
        self.labels = variables.label[confounds.index]
        self.screening = Screening()
        target = str(variables.columns.target)
        self._has_age_target = is_age(target) or variables.catalog.get_kind(target) is Kind.AGE

    def list_candidates(self, measured_etiv: pd.Series) -> list[Candidate]:
        """Return the unused columns that vary, and `measured_etiv` if that is not yet a confound."""
        variables = self._variables
        names = [name for name in variables.roles.list_unused() if name not in variables.columns.match]
        candidates = list(_build_candidates(variables.catalog, names, self._confounds.index))
        has_etiv = ETIV in self._confounds or ETIV in variables.catalog.guesses
        if not has_etiv and measured_etiv.notna().any():
            candidates.append(Candidate(ETIV, Kind.HEAD_SIZE, [measured_etiv]))
        return candidates

    def find_families(self, candidates: list[Candidate]) -> None:
        """Record the `candidates` that hold family IDs."""
        phenotypes = self._variables.catalog.phenotypes
        eligible = [
            candidate for candidate in candidates if candidate.kind not in (*NUISANCE_KINDS, Kind.ANATOMY)
        ]
        for name in find_family_columns(*self._select_rows(eligible, self.labels.notna().to_numpy())):
            self.screening.families[name] = phenotypes.get_categories(name)[self._confounds.index]
            self.add_reason(
                name, "Participants who share a value have unusually alike features.", Role.FAMILY
            )

    def select_possible_confounds(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return the `candidates` that could be balanced, and record why each other one cannot."""
        selected = []
        for candidate in candidates:
            if candidate.name in self.screening.families:
                continue
            if candidate.kind in UNSCREENED_REASONS:
                self.add_reason(candidate.name, UNSCREENED_REASONS[candidate.kind])
            elif candidate.kind is Kind.AGE and self._has_age_target:
                self.add_reason(candidate.name, "The target is made from it.")
            else:
                selected.append(candidate)
        return selected

    def test_confounds(self, candidates: list[Candidate]) -> ScreenResult:
        """Test `candidates` on the labelled participants who are unrelated to one another."""
        return screen_confounds(*self._select_rows(candidates, self._find_independent_rows()))

    def test_acquisition(self, measures: pd.DataFrame) -> None:
        """Record all of `measures` as omitted confounds if any of them is related to the diagnosis."""
        row_mask = self._find_independent_rows()
        _, _, target, confounds = self._select_rows([], row_mask)
        ignored = match_patterns(self._variables.columns.ignore_columns, measures.columns)
        tested = measures[row_mask].reset_index(drop=True).drop(columns=list(ignored))
        names = select_testable_measures(tested, target.is_case)
        related = (
            ", ".join(find_related_measures(tested[names], target.regressors, confounds)) if names else ""
        )
        assignment = Assignment(Role.IGNORED, "It is not related to the diagnosis, given the confounds.")
        if related:
            self.screening.omitted |= {name: measures[name] for name in names}
            reason = (
                f"The scans of {self._variables.task.contrast_phrase} differ in {related}. "
                "A signal must survive balancing that."
            )
            assignment = Assignment(Role.CONFOUND, reason)
            log.warning("%s", reason)
        self.screening.assignments |= dict.fromkeys(names, assignment)
        self.screening.measured_columns += [InputColumn("qc.json", name, name) for name in names]

    def _find_independent_rows(self) -> np.ndarray:
        families = self._variables.families.loc[self._confounds.index].assign(**self.screening.families)
        return self.labels.notna().to_numpy() & _find_unrelated(
            families, self._variables.task.name_groups(self.labels)
        )

    def add_suspect(self, name: str, values: pd.Series, reason: str) -> None:
        """Record the column `name` as a possible confound."""
        self.screening.suspects[name] = values
        self.add_reason(name, f"{reason} The verdict checks whether a signal depends on it.")

    def add_confound(
        self,
        candidate: Candidate,
        reading_index: int,
        reason: str,
        can_add_confounds: bool,
        can_add_site: bool,
    ) -> None:
        """Record `candidate` as a part of the site, as a balanced confound, or as an omitted one."""
        name = candidate.name
        values = candidate.readings[reading_index]
        has_site = SITE in self._confounds or bool(self.screening.site_parts)
        is_reserved = get_column_key(name) in (*RESERVED, SITE)
        is_serial = candidate.kind in SERIAL_KINDS and is_continuous(values)
        if can_add_confounds and can_add_site and _is_site(candidate.kind, values, has_site):
            self.screening.site_parts[name] = values
            self.add_reason(name, reason, Role.SITE)
        elif can_add_confounds and not is_serial and not is_reserved:
            self.screening.confounds[name] = values
            self.add_reason(name, reason, Role.CONFOUND)
        else:
            self.screening.omitted[name] = values
            self.add_reason(
                name, f"{reason} It is not balanced, but a signal must survive that.", Role.CONFOUND
            )
        qualifier = " that is not listed" if name in self.screening.omitted else ""
        log.warning("%s is a confound%s. %s", name, qualifier, reason)

    def add_reason(self, name: str, reason: str, role: Role | None = None) -> None:
        """Append `reason` to the guess about the column `name`, and give it `role`, if that is not None."""
        if name in self._variables.catalog.guesses:
            unused = self._variables.roles.get_assignment(name)
            self.screening.assignments[name] = Assignment(role or unused.role, f"{unused.reason} {reason}")

    def _select_rows(
        self, candidates: list[Candidate], row_mask: np.ndarray
    ) -> tuple[list[Candidate], np.ndarray, Target, pd.DataFrame]:
        """Return `candidates`, the features, the target and the confounds for the rows in `row_mask`."""
        task = self._variables.task
        y = self.labels[row_mask].to_numpy(task.label_type)
        return (
            [candidate.select_rows(row_mask) for candidate in candidates],
            self._features.to_numpy(float)[row_mask],
            Target(task.stratify(y) > 0, task.encode_effects(y), task.has_controls),
            self._confounds[row_mask].reset_index(drop=True),
        )


def _build_candidates(catalog: ColumnCatalog, names: list[str], rows: pd.Index) -> Iterator[Candidate]:
    """Yield each of the columns `names` that varies in `rows`, read as numbers, as categories or as both."""
    for name in names:
        kind = catalog.guesses[name].kind
        try:
            categories = read_categories(catalog, name, keeps_unknown=True)[rows]
        except BadDataError as error:
            log.info("The column %s is not screened: %s", name, error)
            continue
        if categories.nunique() < 2:
            continue
        is_dated = all(map(is_date, categories.dropna().unique()))
        if is_dated or kind is Kind.TIME:
            # A number of years or days may well be an age.
            kind = Kind.TIME if is_dated else Kind.UNKNOWN
        numbers = None if kind in (Kind.SEX, Kind.SITE) else _read_numbers(categories, is_dated)
        if numbers is None or catalog.is_coded(name):
            readings = [categories]
        elif kind in SCANNER_KINDS or (kind not in QUANTITY_KINDS and (numbers.dropna() % 1 == 0).all()):
            readings = [categories] if categories.nunique() == 2 else [numbers, categories]
        else:
            readings = [numbers]
        yield Candidate(name, kind, [values.rename("candidate") for values in readings])


def _read_numbers(texts: pd.Series, is_dated: bool) -> pd.Series | None:
    """Return `texts` as numbers, or dates as days, or else None: an unused column must not raise an error."""
    levels = texts.dropna().unique()
    numbers = texts.map({text: parse_number(text) for text in levels}).astype(float)
    if numbers.count() >= MIN_NUMERIC_SHARE * texts.count():
        return numbers.where(np.isfinite(numbers))
    if is_dated:
        with suppress(BadDataError):
            return to_days(texts)
    return None


def _find_unrelated(families: pd.DataFrame, labels: pd.Series) -> np.ndarray:
    """Return a mask with one case and one control of each family, since the tests assume independent rows."""
    is_repeat = np.zeros(len(labels), bool)
    for _, values in families.items():
        family_ids = drop_placeholders(values)[0].reindex(values.index)
        is_repeat |= family_ids.notna() & pd.concat([family_ids, labels], axis=1).duplicated()
    return ~np.asarray(is_repeat)


def _is_site(kind: Kind, values: pd.Series, has_site: bool) -> bool:
    """Return whether a confound of `kind` with `values` is modelled as a site is."""
    if is_continuous(values):
        return False
    return kind in SCANNER_KINDS or (
        kind in (Kind.UNKNOWN, Kind.ID) and values.nunique() > (MAX_CONFOUND_LEVELS if has_site else 2)
    )
