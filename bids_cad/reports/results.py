"""Read the outputs of a finished analysis."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.cohort.tables.values import get_level_key, is_number
from bids_cad.config import ReportOptions
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import read_json, read_tsv
from bids_cad.evaluation.names import CLINICAL, COMBINED, SELECTED
from bids_cad.reports.options import read_report_options
from bids_cad.reports.task_views import TASK_VIEWS
from bids_cad.tasks import decode_task

TEXT_COLUMNS = (
    "participant_id",
    "site",
    "confound",
    "level",
    "name",
    "column",
    "model",
    "other",
    "first",
    "second",
    "comparison",
)


class Results:
    """The outputs in `files`, of any version. A table that the analysis did not write is None.

    Attributes:
        settings: the content of settings.json.
        config: the options of the analysis, which are part of `settings`.
    """

    def __init__(self, files: AnalysisFiles) -> None:
        self._files = files
        self.settings = files.read_settings()
        self.config = self.settings["asked"]
        self.task = decode_task(self.settings["task"])
        self.metric = self.task.metric
        self.view = TASK_VIEWS[self.task.name](self)
        self.cohort = read_tsv(files["cohort"], ("participant_id", "site", *self.settings["categories"]))
        self.predictability = self.read_table("predictability")
        self.predictability_images = self.read_table("predictability_images")
        self.folds = self.read_table("folds")
        self.agreement = self.read_table("agreement")
        self.exclusions = self.read_table("exclusions")
        self.held_out_sites = self.read_table("held_out_sites")

    def has_output(self, name: str) -> bool:
        """Return whether the output `name`, a key of `OUTPUT_FILENAMES`, exists."""
        return self._files[name].exists()

    def read_table(self, name: str) -> Any:
        """Return the table `name` as a data frame, or None if it does not exist."""
        return read_tsv(self._files[name], TEXT_COLUMNS) if self.has_output(name) else None

    def select_included_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `table` for the participants in `included`. Outputs are in cohort order."""
        return table[table["participant_id"].isin(self.included["participant_id"])].reset_index(drop=True)

    def get_probabilities(self, model: str) -> np.ndarray:
        """Return the scores of `model` for the participants in `included`."""
        return self.get_predictions(model)["probability"].to_numpy()

    def get_predictions(self, model: str) -> pd.DataFrame:
        """Return the rows of predictions.tsv for `model` and the participants in `included`."""
        return self._predictions[self._predictions["model"] == model]

    def name_class(self, levels: str) -> str:
        """Return the name of one of several classes, whose `levels` are joined by +."""
        trained = self.scoring["model"].get("class_names", {}) if self.config["is_scoring"] else {}
        names = self.settings.get("class_names", {}) | trained | (self.options.class_names or {})
        return _name_levels([levels], names) or _name_levels(levels.split("+"), names) or levels

    @cached_property
    def _predictions(self) -> pd.DataFrame:
        return self.select_included_rows(self.read_table("predictions"))

    @cached_property
    def options(self) -> ReportOptions:
        """What the reports are to show."""
        return read_report_options(self._files)

    @property
    def supports_individual_reports(self) -> bool:
        """Whether the analysis has a model, and the tables from which its participants' pages are made."""
        return self.has_output("model_confounds") or (self.has_output("model") and "exclusion" in self.cohort)

    @cached_property
    def class_levels(self) -> dict[str, list[str]]:
        """The target's values for a `case` and for a `control`. Without any, a saved model gives its own."""
        trained = self.scoring["model"] if self.config["is_scoring"] else self.config
        return {key: self.config[key] or trained[key] for key in ("case", "control")}

    @cached_property
    def class_names(self) -> dict[str, str]:
        """The names of the `case` and the `control` class. A saved model's replace those of the sidecar."""
        trained = self.scoring["model"] if self.config["is_scoring"] else {}
        requested = self.options.class_names or {}
        names = {}
        for key, levels in self.class_levels.items():
            # The new data may have other codes than the training data had.
            trained_name = _name_levels(trained.get(key, []), trained.get("class_names", {}))
            sidecar_name = _name_levels(levels, self.settings.get("class_names", {}) | requested)
            prefix = f"{self.config['target']} = " if all(map(is_number, levels)) else ""
            own_name = sidecar_name if _name_levels(levels, requested) else trained_name or sidecar_name
            names[key] = own_name or prefix + " or ".join(levels)
        return names

    @cached_property
    def effects(self) -> Any:
        """feature_effects.tsv, or None. Before version 6 it has only `name` and `t`."""
        return self.read_table("feature_effects")

    @cached_property
    def tested_effects(self) -> pd.DataFrame:
        """The rows of `effects` that have corrected p values, and of a feature's several, the strongest."""
        has_tests = self.effects is not None and "p_fwe" in self.effects
        return self.effects.dropna(subset="p_fwe").drop_duplicates("name") if has_tests else pd.DataFrame()

    @cached_property
    def voxel_test(self) -> dict[str, Any]:
        """The content of clusters.json, which is empty if the voxels were not tested."""
        return read_json(self._files["clusters_sidecar"]) if self.has_output("clusters_sidecar") else {}

    @cached_property
    def _comparisons(self) -> dict[bool, pd.DataFrame]:
        """The rows of comparisons.tsv, by whether they involve a model of --clinical."""
        if (table := self.read_table("comparisons")) is None:
            return {}
        names = [CLINICAL, COMBINED] if self.config["clinical"] else []
        return dict(list(table.groupby(table[["model", "other"]].isin(names).any(axis=1))))

    @property
    def clinical_comparisons(self) -> pd.DataFrame:
        """The paired differences that involve a clinical model. The first is `combined` minus `clinical`."""
        return self._comparisons.get(True, pd.DataFrame())

    @property
    def model_comparisons(self) -> pd.DataFrame:
        """The other paired differences."""
        return self._comparisons.get(False, pd.DataFrame())

    @property
    def has_deconfounded_score(self) -> bool:
        """Whether the classes overlap enough in the confounds for it."""
        return pd.notna(self.scores[self.metric.deconfounded_key][SELECTED])

    @property
    def feature_tables(self) -> list[str]:
        """The names of the files that the features came from. Older versions do not list them."""
        columns = self.read_table("columns")
        return [] if columns is None else columns["table"][columns["role"] == "feature"].unique().tolist()

    @cached_property
    def scoring(self) -> dict[str, Any]:
        """The content of scoring.json."""
        return read_json(self._files["scoring"])

    @cached_property
    def predictability_by_input(self) -> pd.DataFrame:
        """Both predictability tables, with the column `input` to distinguish them."""
        return pd.concat(
            [self.predictability.assign(input="features"), self.predictability_images], ignore_index=True
        )

    @cached_property
    def verdict(self) -> dict[str, Any]:
        """The content of verdict.json."""
        return read_json(self._files["verdict"])

    @cached_property
    def ensemble_weights(self) -> dict[str, float]:
        """Each model's weight in `selected`. It is empty before version 5, which had no ensemble."""
        return (self.scoring if self.config["is_scoring"] else self.verdict).get("ensemble_weights", {})

    @cached_property
    def scores(self) -> pd.DataFrame:
        """scores.tsv, indexed by model."""
        return self.read_table("scores").set_index("model")

    @cached_property
    def features(self) -> Any:
        """features.tsv, or None."""
        return self.read_table("features")

    @property
    def included(self) -> pd.DataFrame:
        """The rows of cohort.tsv that count in the scores. A saved model also scores other participants."""
        return self.cohort[self.cohort.get("counted", self.cohort["included"])]

    @property
    def family_sizes(self) -> list[int]:
        """The size of each family with several members in `included`. Older versions have no families."""
        if "family_id" not in self.cohort:
            return []
        return [size for size in self.included["family_id"].value_counts() if size > 1]

    @property
    def missing_cell_count(self) -> int:
        """The number of missing values in features.tsv."""
        return 0 if self.features is None else int(self.features.isna().to_numpy().sum())


def _name_levels(levels: list[str], names: dict[str, str]) -> str:
    """Return the distinct `names` of `levels` as one phrase, or "" if none of them has a name."""
    names_by_key = {get_level_key(level): name for level, name in names.items()}
    if names_by_key.keys().isdisjoint(map(get_level_key, levels)):
        return ""
    return " or ".join(dict.fromkeys(names_by_key.get(get_level_key(level), level) for level in levels))
