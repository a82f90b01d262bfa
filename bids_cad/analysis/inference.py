"""--model: score new participants, and where they have labels, validate the model on them."""

import dataclasses
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.analysis.base import Analysis
from bids_cad.analysis.prediction_audit import (
    DECIMAL_COUNT,
    DEVIATIONS_TASK,
    FeatureStatistics,
    PredictionAudit,
)
from bids_cad.analysis.scoring import ModelScoring, ScoringResult
from bids_cad.cohort.selection import MIN_CLASS_SIZE
from bids_cad.cohort.statuses import ExclusionKind
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_json, write_tsv
from bids_cad.design_matrix import SITE, is_age
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.ensemble import list_members
from bids_cad.evaluation.score_audit import Predictions
from bids_cad.evaluation.tasks import Task
from bids_cad.inference.applicability import explain_withheld_scores
from bids_cad.inference.bundle import read_model
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.inference.overlap import find_training_overlap, get_declared_ids
from bids_cad.inference.sites import SiteCalibration, draw_controls
from bids_cad.persistence.normative import write_norms
from bids_cad.splitting import count_groups_per_class

log = logging.getLogger(__name__)
CALIBRATION_REASON = "Calibrates the site, and so gets no score."


@dataclass(frozen=True, repr=False)
class InferenceAnalysis(Analysis):
    """Scores `cohort` with the saved `model`, starting from the sites in `prior_calibration`."""

    model: Path
    metadata: ModelMetadata
    prior_calibration: SiteCalibration

    @cached_property
    def model_confounds(self) -> pd.DataFrame:
        """The confounds, with the names and level spellings of the model."""
        return self.prior_calibration.map_sites(
            self.metadata.select_confounds(self.cohort.confounds, self.cohort.origins)
        )

    @cached_property
    def features(self) -> pd.DataFrame:
        """The model's features, in its order."""
        return self.metadata.select_features(self.cohort.features)

    @cached_property
    def training_overlap(self) -> pd.DataFrame | None:
        """The flags from `find_training_overlap`, or None without the training cohort."""
        return find_training_overlap(
            self.model.parent, self.metadata, self.cohort.included, self.model_confounds, self.features
        )

    @cached_property
    def withholding_reasons(self) -> pd.Series:
        """For each participant, why the model does not apply, or an empty string."""
        weights = None
        has_missing_cells = not self.cohort.pending_count and self.features.isna().any(axis=None)
        if has_missing_cells and (tables := read_model(self.model).get("tables")):
            weights = tables.compute_feature_weights()
        return explain_withheld_scores(self.features, self.model_confounds, weights, self.metadata.ranges)

    @cached_property
    def participants(self) -> pd.DataFrame:
        """Each participant's flags. A row with a `reason` gets no score; only `counted` rows validate."""
        participants = self.cohort.included[["participant_id", "label"]].astype({"label": float})
        sites = self.model_confounds[SITE]
        for flag in ("in_training", "related_to_training"):
            participants[flag] = False if self.training_overlap is None else self.training_overlap[flag]
        groups = pd.Series(self.cohort.groups)
        is_linked = groups.isin(groups[participants["in_training"] | participants["related_to_training"]])
        participants["related_to_training"] = is_linked & ~participants["in_training"]
        participants["unseen_site"] = ~sites.isin(self.metadata.sites)
        is_eligible = (
            participants["unseen_site"]
            & ~sites.isin(self.prior_calibration.controls)
            & ~participants["in_training"]
        )
        is_eligible &= self.withholding_reasons == ""
        count = 0 if self.metadata.harmonization == "none" else self.config.calibration_controls
        task = self.cohort.task
        labels = participants["label"]
        is_case = pd.Series(~task.find_controls(labels.to_numpy()), dtype=float).where(labels.notna())
        drawn = draw_controls(
            sites[is_eligible], is_case[is_eligible], count, self.config.random_seed, groups
        )
        participants["drawn"] = participants.index.isin(drawn)
        participants["calibrates"] = participants["drawn"] | self.prior_calibration.find_controls(
            sites, participants["participant_id"]
        )
        participants["reason"] = self.withholding_reasons.mask(participants["calibrates"], CALIBRATION_REASON)
        has_calibration_family = get_declared_ids(self.cohort.included).isin(self.prior_calibration.families)
        participants["related_to_calibration"] = groups.isin(
            groups[participants["calibrates"] | has_calibration_family]
        )
        participants["site_calibrated"] = sites.isin(
            [*self.prior_calibration.controls, *sites[participants["drawn"]]]
        )
        participants["age_out_of_range"] = False
        for name in filter(is_age, self.metadata.ranges):
            participants["age_out_of_range"] |= ~self.model_confounds[name].between(
                *self.metadata.ranges[name]
            )
        counted = participants["label"].notna() & (participants["reason"] == "")
        counted &= ~is_linked & ~participants["related_to_calibration"]
        strata = task.stratify(labels[counted].to_numpy())
        counts = count_groups_per_class(strata, groups[counted].to_numpy(), len(task.stratum_names))
        is_enough = min(counts) >= MIN_CLASS_SIZE
        return participants.assign(counted=counted & is_enough)

    @cached_property
    def validation(self) -> PredictionAudit | None:
        """The audit of the counted participants, or None if there are none."""
        counted = self.participants["counted"].to_numpy()
        return PredictionAudit(self.cohort.select_rows(counted), self.config) if counted.any() else None

    @cached_property
    def scoring(self) -> ModelScoring:
        """The application of the model to the participants."""
        task = self.cohort.task
        drawn = self.participants["drawn"].to_numpy()
        # Only the labels of the rows that calibrate a site are read.
        y = self.participants["label"].where(drawn, 0).to_numpy(task.label_type)
        return ModelScoring(
            self.model,
            self.metadata,
            Dataset.from_array(self.features.to_numpy(float), self.model_confounds, y=y, task=task),
            self.cohort.files if self.config.uses_images else None,
            self.prior_calibration.terms,
            np.flatnonzero(drawn),
            np.flatnonzero(self.participants["reason"] == ""),
        )

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the scoring tasks, which keep files in `work_directory`, and the validation's tasks."""
        if new_origins := sorted(set(self.cohort.origins) - set(self.metadata.origins)):
            log.warning("The model saw no scan processed as some of these were: %s.", "; ".join(new_origins))
        tasks = self.validation.build_tasks(work_directory, device) if self.validation else {}
        # The deviations are from the saved norms, and not from these participants' own.
        tasks.pop(DEVIATIONS_TASK, None)
        return self.scoring.build_tasks(work_directory) | tasks

    def _extend_calibration(self, site_terms: dict[str, Any]) -> SiteCalibration:
        """Return `prior_calibration` with `site_terms`, and with the controls that this run drew."""
        drawn = self.participants["drawn"].to_numpy()
        controls = (
            self.participants["participant_id"][drawn].groupby(self.model_confounds[SITE]).agg(list).to_dict()
        )
        families = sorted(
            {*self.prior_calibration.families, *get_declared_ids(self.cohort.included)[drawn].dropna()}
        )
        return dataclasses.replace(
            self.prior_calibration,
            controls=self.prior_calibration.controls | controls,
            terms=site_terms,
            families=families,
        )

    def _write_individual_tables(self, result: ScoringResult, files: AnalysisFiles) -> None:
        """Write the scored participants' contributions and z-scores, and what their centile charts need."""
        rows = result.is_unusual.index
        confounds = self.model_confounds.loc[rows]
        tables = {"contributions": result.contributions.round(DECIMAL_COUNT), "model_confounds": confounds}
        if result.norms:
            z_scores = result.norms.compute_z_scores(self.features.loc[rows].to_numpy(float), confounds)
            tables["deviations"] = pd.DataFrame(
                z_scores.round(DECIMAL_COUNT), rows, self.metadata.feature_names
            )
            write_norms(files["norms"].parent, result.norms)
        for name, table in tables.items():
            write_tsv(self._add_participant_ids(table).loc[rows], files[name])

    def _build_cohort_table(self) -> pd.DataFrame:
        """Return cohort.tsv, where a participant without a score is not included, and has the reason."""
        table = self.cohort.table.astype({"reason": object, "exclusion": object}).assign(counted=False)
        participants = self.participants.set_axis(table.index[table["included"]])
        table.loc[participants.index, "counted"] = participants["counted"]
        reasons = participants["reason"][participants["reason"] != ""]
        table.loc[reasons.index, "included"] = False
        table.loc[reasons.index, "reason"] = reasons
        kinds = {True: ExclusionKind.CALIBRATION, False: ExclusionKind.NOT_APPLICABLE}
        table.loc[reasons.index, "exclusion"] = [
            kinds[calibrates].name.lower() for calibrates in participants["calibrates"][reasons.index]
        ]
        return table

    def write_outputs(self, results: dict[str, Any], files: AnalysisFiles) -> None:
        """Write the scores in `results`, any site calibration and any validation to `files`."""
        result = self.scoring.collect_results(results)
        outputs = result.outputs
        scored_rows = result.is_unusual.index
        calibration = self._extend_calibration(result.site_terms)
        metadata = self.metadata
        participants = self.participants
        overlap_count = int((participants["in_training"] | participants["related_to_training"]).sum())
        summary = {
            "external": self.training_overlap is not None and not overlap_count,
            "recommended_model": metadata.recommended_model,
            "ensemble_weights": metadata.ensemble_weights,
        }
        if self.validation:
            is_counted = participants["counted"][scored_rows].to_numpy()
            counted = {name: values[is_counted] for name, values in outputs.items()}
            predictions = Predictions(counted, list_members(metadata.ensemble_weights), is_frozen=True)
            self.validation.write_evaluation(
                self.validation.audit.build_result(predictions, results, summary),
                FeatureStatistics.collect(results),
                files,
            )
        else:
            files.remove_outputs()

        flags = participants[["unseen_site", "site_calibrated", "age_out_of_range", "in_training", "counted"]]
        flags = flags.loc[scored_rows].assign(
            unusual_features=result.is_unusual,
            **participants.loc[scored_rows, ["related_to_calibration", "related_to_training"]],
        )
        task = self.cohort.task
        labels = participants["label"][scored_rows]
        tables = [
            participants.loc[scored_rows, ["participant_id"]]
            .assign(model=model, fold=None, label=labels)
            .assign(**task.tabulate_outputs(values, labels), **task.tabulate_decisions(values))
            .join(flags)
            for model, values in outputs.items()
        ]
        write_tsv(pd.concat(tables, ignore_index=True), files["predictions"])
        write_tsv(self._build_cohort_table(), files["cohort"])
        write_tsv(self._add_participant_ids(self.cohort.features).loc[scored_rows], files["features"])
        self._write_individual_tables(result, files)
        if calibration.controls:
            calibration.write(files["calibration"].parent)
        sites = [
            {"site": site, "people": int(count), "is_known": site in metadata.sites}
            | {"controls": len(calibration.controls.get(site, ()))}
            for site, count in self.model_confounds[SITE].value_counts().sort_index().items()
        ]
        summary |= {
            "has_training_cohort": self.training_overlap is not None,
            "in_training": overlap_count,
            "sites": sites,
        }
        write_json(
            summary | {"model": metadata.to_dict() | {"feature_names": len(metadata.feature_names)}},
            files["scoring"],
        )
