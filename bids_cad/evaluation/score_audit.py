"""From out-of-sample scores to the deconfounded score, the three checks and the verdict."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.audit.breakdown import compare_models, compute_attribution, score_subgroups
from bids_cad.audit.predictability import is_predictable
from bids_cad.audit.scorer import MIN_EFFECTIVE_N, Scorer
from bids_cad.audit.sensitivity import build_checks
from bids_cad.classifiers.registry import InputType, ModelSpec
from bids_cad.evaluation.baselines import predict_baselines
from bids_cad.evaluation.clinical import CLINICAL_PAIRS, convert_to_log_odds, predict_clinical_models
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import CLINICAL, COMBINED, CONFOUNDS_ONLY, QUALITY_ONLY, SELECTED
from bids_cad.evaluation.options import TrainingOptions
from bids_cad.evaluation.predictability import PredictabilityAudit
from bids_cad.evaluation.result import EvaluationResult
from bids_cad.evaluation.scoring import (
    apply_checks,
    score_held_out,
    score_models,
)
from bids_cad.splitting import make_splitter
from bids_cad.tasks.base import Outputs
from bids_cad.thresholds import SIGNIFICANCE

# The columns of a model's scores that only verdict.json has.
VERDICT_DETAILS = ["reason", "participants_needed", "sensitivity_checks"]


@dataclass(frozen=True)
class Predictions:
    """The out-of-sample `outputs` of `selected` and of each model.

    Attributes:
        selected_models: the models whose scores make up `selected`.
        is_cross_validated: whether they come from the audit's own outer folds.
        is_frozen: whether they come from a model that was trained on other participants alone.
        held_out: the same for held-out sites, with NaN for a participant whose site was not held out.
        image_predictability: the predictability of the confounds from what the image models see.
        training_scores: the argument of `predict_clinical_models`.
    """

    outputs: Outputs
    selected_models: Collection[str]
    is_cross_validated: bool = False
    is_frozen: bool = False
    held_out: Outputs = field(default_factory=dict)
    image_predictability: pd.DataFrame | None = None
    training_scores: Mapping[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class ScoreAudit:
    """Audits scores for the participants in `dataset`, whoever computed them.

    Attributes:
        has_features: whether `dataset` has features, or will have, from which to predict the confounds.
        quality: image quality measures, for the baseline `quality-only`.
        omitted: confounds that the headline score does not balance.
        suspects: columns that may be confounds.
        clinical: the predictors of the models `clinical` and `combined`, which need at least one.
    """

    dataset: Dataset
    options: TrainingOptions
    has_features: bool = True
    quality: pd.DataFrame = field(default_factory=pd.DataFrame)
    omitted: pd.DataFrame = field(default_factory=pd.DataFrame)
    suspects: pd.DataFrame = field(default_factory=pd.DataFrame)
    clinical: pd.DataFrame = field(default_factory=pd.DataFrame)

    @cached_property
    def folds(self) -> np.ndarray:
        """Each participant's outer fold."""
        dataset = self.dataset
        return make_splitter("outer", self.options.random_state).assign_folds(
            dataset.confounds, dataset.strata, dataset.groups
        )

    @cached_property
    def scorer(self) -> Scorer:
        """The task's scorer for the whole cohort."""
        return self.dataset.build_scorer()

    @property
    def predictability(self) -> PredictabilityAudit:
        """The second check, before and after harmonization."""
        harmonizations = dict.fromkeys(["none", self.options.harmonization]) if self.has_features else ()
        return PredictabilityAudit(self.dataset, tuple(harmonizations), self.options.random_state)

    def score_outputs(self, outputs: Outputs, is_frozen: bool = False) -> pd.DataFrame:
        """Return the scores and verdict of each model in `outputs`. See `Predictions.is_frozen`."""
        return self._score_rows(self.scorer, slice(None), outputs, is_frozen)

    def score_pairs(self, outputs: Outputs, is_frozen: bool = False) -> pd.DataFrame:
        """Return the same for each pair of classes. It is empty unless there are more than two."""
        tables = []
        for pair in self.scorer.iterate_pairs():
            pair_outputs = {name: pair.select_outputs(values) for name, values in outputs.items()}
            table = self._score_rows(pair.scorer, pair.rows, pair_outputs, is_frozen)
            for position, (column, index) in enumerate(
                {"first": pair.first, "second": pair.second}.items(), 1
            ):
                table.insert(position, column, self.dataset.task.get_label_name(index))
            tables.append(table)
        return (
            pd.concat(tables).sort_index(kind="stable").reset_index(drop=True) if tables else pd.DataFrame()
        )

    def _score_rows(
        self, scorer: Scorer, rows: np.ndarray | slice, outputs: Outputs, is_frozen: bool
    ) -> pd.DataFrame:
        """`scorer` and `outputs` are those of the cohort's `rows`."""
        omitted, suspects = (
            table if table.empty else table.iloc[rows] for table in (self.omitted, self.suspects)
        )
        baseline_names = [
            CONFOUNDS_ONLY,
            QUALITY_ONLY,
            *([] if self.clinical.empty else [CLINICAL, COMBINED]),
        ]
        scores = score_models(scorer, outputs, is_frozen, baseline_names)
        return apply_checks(scores, outputs, build_checks(scorer, omitted, suspects), is_frozen)

    def build_result(
        self, predictions: Predictions, task_results: dict[str, Any], findings: dict[str, Any]
    ) -> EvaluationResult:
        """Audit `predictions`.

        `task_results` has those of `predictability`, and `findings` begin the verdict.
        """
        dataset = self.dataset
        scorer = self.scorer
        is_frozen = predictions.is_frozen
        selected = predictions.outputs[SELECTED]
        baselines = predict_baselines(dataset.y, dataset.confounds, self.quality, self.folds, dataset.task)
        if not self.clinical.empty:
            clinical = predict_clinical_models(
                dataset, self.clinical, self.folds, convert_to_log_odds(selected), predictions.training_scores
            )
            baselines = {str(name): values.to_numpy() for name, values in clinical.items()} | baselines
        outputs = predictions.outputs | baselines
        scores = self.score_outputs(outputs, is_frozen)
        pairs = self.score_pairs(outputs, is_frozen)
        predictability = self.predictability.collect_results(task_results)
        held_out = score_held_out(scorer, predictions.held_out)
        verdict = findings | self._build_verdict(predictions, scores, pairs, predictability, held_out)

        subgroups = score_subgroups(scorer, selected, is_frozen)
        comparisons = pd.DataFrame()
        if scorer.effective_n >= MIN_EFFECTIVE_N:
            verdict["attribution"] = compute_attribution(scorer, selected)
            models = {name: values for name, values in predictions.outputs.items() if name != SELECTED}
            comparisons = compare_models(scorer, models, is_frozen)
            if not self.clinical.empty:
                clinical = compare_models(scorer, outputs, pairs=CLINICAL_PAIRS)
                comparisons = (
                    pd.concat([clinical, comparisons], ignore_index=True) if len(comparisons) else clinical
                )
            if predictions.is_cross_validated:
                verdict |= scorer.fit_uncertainty(selected)
        return EvaluationResult(
            scores=scores.drop(columns=VERDICT_DETAILS),
            predictions=self._stack_predictions(
                outputs, outputs if predictions.is_cross_validated else baselines
            ),
            verdict=verdict,
            weights=pd.DataFrame({"participant_id": dataset.participant_ids, "weight": scorer.weights}),
            predictability=predictability,
            predictability_images=predictions.image_predictability,
            held_out_sites=held_out if len(held_out) else None,
            subgroups=subgroups if len(subgroups) else None,
            comparisons=comparisons if len(comparisons) else None,
            pairs=pairs.drop(columns=VERDICT_DETAILS) if len(pairs) else None,
            confusion=dataset.task.count_confusions(dataset.y, selected, scorer.weights),
            selected_outputs=selected,
        )

    def _stack_predictions(self, outputs: Outputs, cross_validated: Collection[str]) -> pd.DataFrame:
        y = self.dataset.y
        tables = [
            pd.DataFrame(
                {
                    "participant_id": self.dataset.participant_ids,
                    "model": model,
                    "fold": self.folds if model in cross_validated else None,
                    "label": y.astype(np.result_type(y, int)),
                    **self.dataset.task.tabulate_outputs(values, y),
                }
            )
            for model, values in outputs.items()
        ]
        return pd.concat(tables, ignore_index=True)

    def _build_verdict(
        self,
        predictions: Predictions,
        scores: pd.DataFrame,
        pairs: pd.DataFrame,
        predictability: pd.DataFrame,
        held_out: pd.DataFrame,
    ) -> dict[str, Any]:
        scorer = self.scorer
        metric = scorer.metric
        keys = ["verdict", metric.key, metric.deconfounded_key, f"{metric.deconfounded_key}_high", "p_value"]
        keys += VERDICT_DETAILS
        associations = scorer.compute_associations()
        predictability = pd.concat(
            [predictability.assign(input="features"), predictions.image_predictability], ignore_index=True
        )
        predictability = predictability[predictability["harmonization"] == self.options.harmonization]
        held_out_scores = held_out.set_index("model").to_dict("index")
        specs = {spec.name: spec for spec in self.options.models}
        models = {}
        for row in scores[scores["verdict"].notna()].to_dict("records"):
            name = row["model"]
            members = [
                specs.get(member) for member in (predictions.selected_models if name == SELECTED else [name])
            ]
            discordance = {
                key: result
                for key in associations["confound"]
                if (result := scorer.summarize_discordance(predictions.outputs[name], scorer.confounds[key]))
            }
            is_linear = name in specs and specs[name].is_linear
            models[name] = {key: row[key] for key in keys} | {
                "confounds_related_to_target": associations["confound"][
                    associations["p"] < SIGNIFICANCE
                ].tolist(),
                "confounds_predictable": _list_predictable_confounds(predictability, members, is_linear),
                "misled_by": [
                    key
                    for key, result in discordance.items()
                    if result[metric.key] < metric.chance < row[metric.key]
                ],
                "against_the_grain": discordance,
                "held_out_sites": held_out_scores.get(name),
            }
            if len(pairs):
                models[name]["pairs"] = pairs.loc[pairs["model"] == name, ["first", "second", *keys]].to_dict(
                    "records"
                )
        return {
            "verdict": models[SELECTED]["verdict"],
            "effective_n": scorer.effective_n,
            "at_one_class_sites": scorer.count_unbalanced_rows(),
            "associations": associations.to_dict("records"),
            "models": models,
        }


def _list_predictable_confounds(
    predictability: pd.DataFrame, members: Sequence[ModelSpec | None], is_linear: bool
) -> list[str] | None:
    """Return the confounds that show in what `members` see, or None if that input was not tested.

    A member that is None is another tool's model, which is taken to see the features.
    """
    inputs = {"voxels" if spec and spec.input_type is InputType.IMAGES else "features" for spec in members}
    inputs.update(spec.name for spec in members if spec and spec.is_network)
    tested = predictability[predictability["input"].isin(inputs)]
    if tested.empty:
        return None
    predictable = tested[is_predictable(tested)]
    if is_linear:
        predictable = predictable[predictable["learner"] == "linear"]
    return predictable["confound"].unique().tolist()
