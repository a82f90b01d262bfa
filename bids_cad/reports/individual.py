"""The individual reports: a page for each participant whom a saved model scored, or who was asked for."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

import pandas as pd
from scipy.special import ndtr

from bids_cad.audit.classification import Estimate, shift_prior
from bids_cad.audit.recalibration import compute_probability_range
from bids_cad.cohort.statuses import ExclusionKind
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.derivatives.group import VOXEL_SUFFIX, AnalysisFiles
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.derivatives.writing import read_json, read_tsv
from bids_cad.design_matrix import SITE, is_age
from bids_cad.evaluation.names import SELECTED
from bids_cad.normative.model import NormativeModel
from bids_cad.persistence.normative import read_norms
from bids_cad.reports.caveats import explain_refusal, iterate_caveats
from bids_cad.reports.centile_charts import CentileChart, build_centile_charts
from bids_cad.reports.pages import write_page
from bids_cad.reports.participant import link_individual_reports
from bids_cad.reports.regions import draw_regions, match_regions
from bids_cad.reports.results import Results
from bids_cad.thresholds import EQUAL_PRIORS

DRIVER_COUNT = 6
CHART_COUNT = 6
EXTREME_Z = 1.96
MAP_LIMIT_Z = 4
EXAMPLE_PREVALENCES = (0.01, 0.1, 0.5)


def list_report_participants(results: Results) -> list[str]:
    """Return the IDs of the participants who get a page in the analysis `results`."""
    cohort = results.cohort
    labels = results.options.individual_reports
    if labels:
        is_requested = cohort["participant_id"].str.removeprefix("sub-").isin(labels)
    else:
        is_requested = pd.Series(False, cohort.index)
    if results.config["is_scoring"] or labels == ():
        without_page = [ExclusionKind.NO_SCAN, ExclusionKind.SAME_PERSON, ExclusionKind.CALIBRATION]
        has_page = ~cohort["exclusion"].isin([kind.name.lower() for kind in without_page])
        is_requested |= has_page if results.config["is_scoring"] else cohort["included"]
    return cohort["participant_id"][is_requested].tolist()


def write_individual_reports(files: AnalysisFiles, participant_ids: Sequence[str]) -> None:
    """Write the pages of `participant_ids` to the analysis `files`, and link each with its scan's report."""
    results = Results(files)
    builder = _PageBuilder(results, files)
    cohort = results.cohort
    for participant in cohort[cohort["participant_id"].isin(participant_ids)].to_dict("records"):
        path = files.get_individual_report_path(participant["participant_id"])
        context = builder.build_context(participant)
        write_page("individual.html", path, name=files.name, results=results, **context)
        if context["scan_report"]:
            link_individual_reports(files.root / context["scan_report"])


class _PageBuilder:
    """Reads the outputs that all pages share, once."""

    def __init__(self, results: Results, files: AnalysisFiles) -> None:
        self._results = results
        self._files = files
        self._is_scoring = results.config["is_scoring"]

    @cached_property
    def _model(self) -> dict[str, Any]:
        """The saved model's metadata."""
        return (
            self._results.scoring["model"] if self._is_scoring else read_json(self._files["model"])["about"]
        )

    @cached_property
    def _tables(self) -> dict[str, pd.DataFrame]:
        """The outputs that have a row for each participant, indexed by ID."""
        text_columns = ("participant_id", SITE, *self._model["levels"])
        paths = {
            name: self._files[name] for name in ("predictions", "features", "deviations", "contributions")
        }
        paths["confounds"] = self._files["model_confounds" if self._is_scoring else "cohort"]
        tables = {
            name: read_tsv(path, text_columns if name == "confounds" else text_columns[:1]).set_index(
                "participant_id"
            )
            for name, path in paths.items()
            if path.exists()
        }
        tables["predictions"] = tables["predictions"].query(f"model == '{SELECTED}'")
        tables["confounds"] = tables["confounds"].fillna({SITE: ""})
        if "deviations" in tables:
            # New data may spell and order the features otherwise than the model does.
            names = tables["deviations"].columns
            features = tables["features"].rename(columns=get_column_key)
            features = features.loc[:, ~features.columns.duplicated()]
            tables["features"] = features[names.map(get_column_key)].set_axis(names, axis=1)
        return tables

    @cached_property
    def _norms(self) -> NormativeModel:
        return read_norms(self._files["norms"].parent)

    @cached_property
    def _regions(self) -> dict[str, dict[str, list[int]]]:
        has_images = self._results.config["features"] != "files" or self._model["processing"]
        return match_regions(self._tables["deviations"].columns) if has_images else {}

    def build_context(self, participant: dict[str, Any]) -> dict[str, Any]:
        """Return the variables of the page of `participant`, a row of cohort.tsv."""
        participant_id = participant["participant_id"]
        training = self._model["cross_validation"][SELECTED]
        context = {
            "participant": participant,
            "model": self._model,
            "training": training,
            "refusal": explain_refusal(participant, training["verdict"]),
            **self._describe_scan(participant["scan"]),
        }
        if not participant["included"]:
            return context
        tables = self._tables
        flags = tables["predictions"].loc[participant_id]
        missing_count = int(tables["features"].loc[participant_id].isna().sum())
        z = pd.Series(dtype=float)
        if "deviations" in tables:
            z = tables["deviations"].loc[participant_id].astype(float)
        drivers = self._list_drivers(participant_id, z) if not context["refusal"] else []
        return context | {
            "outputs": flags,
            **(self._describe_probability(flags["probability"]) if "probability" in flags else {}),
            "drivers": drivers,
            "z": z.dropna(),
            "centiles": 100 * ndtr(z),
            "extreme_count": int((z.abs() > EXTREME_Z).sum()),
            "charts": self._build_charts(participant_id, z.dropna(), [row["feature"] for row in drivers]),
            "maps": {
                measure: draw_regions(
                    z, labels, MAP_LIMIT_Z, f"{measure or 'deviation'}: z".capitalize()
                ).to_data_uri()
                for measure, labels in (self._regions if len(z) else {}).items()
            },
            "caveats": list(
                iterate_caveats(flags, missing_count, self._model, context["qc"].get("passed", True))
            ),
        }

    def _describe_scan(self, scan: Any) -> dict[str, Any]:
        """Return the `qc` and the name of the `scan_report`. Both are empty if `scan` was not processed."""
        if not isinstance(scan, str) or not self._model["processing"]:
            return {"qc": {}, "scan_report": ""}
        files = ScanFiles(self._files.root, PurePath(scan))
        return {
            "qc": files.read_qc() if files["qc"].is_file() else {},
            "scan_report": files.report.name if files.report.is_file() else "",
        }

    def _describe_probability(self, probability: float) -> dict[str, Any]:
        """Return the probability of being a case, with its range, at the chosen prevalence and at others."""
        prevalence = self._results.options.prevalence or EQUAL_PRIORS
        recalibration = self._model.get("recalibration")
        estimate = Estimate(probability, float("nan"), float("nan"))
        if recalibration:
            estimate = compute_probability_range(probability, recalibration)
        others = (other for other in EXAMPLE_PREVALENCES if other != prevalence)
        return {
            "prevalence": prevalence,
            "probability": Estimate(*shift_prior(estimate, EQUAL_PRIORS, prevalence)),
            "other_probabilities": {other: shift_prior(probability, EQUAL_PRIORS, other) for other in others},
        }

    def _list_drivers(self, participant_id: str, z: pd.Series) -> list[dict[str, Any]]:
        """Return the largest contributions to the participant's log odds."""
        if "contributions" not in self._tables:
            return []
        contributions = self._tables["contributions"].loc[participant_id].astype(float)
        largest = contributions[contributions != 0].sort_values(key=abs, ascending=False).head(DRIVER_COUNT)
        return [
            {
                "feature": (feature := name if name in z else str(name).removesuffix(VOXEL_SUFFIX)),
                "is_voxels": feature != name,
                "contribution": contribution,
                "share": contribution / largest.abs().max(),
                "z": z.get(feature),
            }
            for name, contribution in largest.items()
        ]

    def _build_charts(self, participant_id: str, z: pd.Series, driver_names: list[str]) -> list[CentileChart]:
        """Chart the first `driver_names`, and then the features with the most extreme `z`."""
        age_name = next(filter(is_age, self._model["ranges"]), None)
        if age_name is None or z.empty:
            return []
        leading = list(dict.fromkeys(name for name in driver_names if name in z))[: CHART_COUNT // 2]
        names = list(dict.fromkeys([*leading, *z.abs().nlargest(CHART_COUNT).index]))[:CHART_COUNT]
        features = self._tables["features"].loc[participant_id]
        return build_centile_charts(
            self._norms,
            self._tables["confounds"].loc[[participant_id]],
            age_name,
            self._model["ranges"][age_name],
            features,
            {name: features.index.get_loc(name) for name in names},
        )
