"""The one place where the options choose the kind of group analysis.

Each analysis is imported when it is built: its libraries take seconds to load, and a finished analysis
needs none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.inputs import CohortRules
from bids_cad.config import Settings

if TYPE_CHECKING:
    from bids_cad.analysis.base import Analysis


@dataclass(frozen=True)
class AnalysisKind:
    """What the group level needs to know about a kind of analysis."""

    build_analysis: Callable[[Cohort, Settings], Analysis]
    cohort_rules: CohortRules
    logs_cost: bool = False
    """The analysis can take hours, so its estimated cost is logged before any scan is processed."""


def choose_analysis_kind(settings: Settings) -> AnalysisKind:
    """Return the kind of analysis that --model, --study or --predictions selects, or else cross-validation.

    A saved model and the studies keep the confounds that they were given.
    """
    if settings.model:
        return AnalysisKind(_build_inference, CohortRules(adds_confounds=False, keeps_all_features=True))
    if settings.analysis_config.study == "t-masking":
        rules = CohortRules(adds_confounds=False, matches_by_default=True)
        return AnalysisKind(_build_masking_study, rules, logs_cost=True)
    if settings.analysis_config.study == "adjustment":
        return AnalysisKind(_build_adjustment_study, CohortRules(adds_confounds=False))
    if settings.analysis_config.is_external:
        return AnalysisKind(_build_prediction_audit, CohortRules())
    return AnalysisKind(_build_cross_validation, CohortRules())


def _build_inference(cohort: Cohort, settings: Settings) -> Analysis:
    from bids_cad.workflows.saved import build_inference_analysis

    return build_inference_analysis(cohort, settings)


def _build_masking_study(cohort: Cohort, settings: Settings) -> Analysis:
    from bids_cad.studies.masking.study import MaskingStudy

    return MaskingStudy(cohort, settings.analysis_config, settings.bids_dir)


def _build_adjustment_study(cohort: Cohort, settings: Settings) -> Analysis:
    from bids_cad.studies.adjustment import AdjustmentStudy

    return AdjustmentStudy(cohort, settings.analysis_config)


def _build_prediction_audit(cohort: Cohort, settings: Settings) -> Analysis:
    from bids_cad.analysis.prediction_audit import PredictionAudit

    return PredictionAudit(cohort, settings.analysis_config)


def _build_cross_validation(cohort: Cohort, settings: Settings) -> Analysis:
    arguments = cohort, settings.analysis_config, settings.report_options.class_names or {}
    if settings.analysis_config.uses_images:
        from bids_cad.analysis.image_cross_validation import ImageCrossValidationAnalysis

        return ImageCrossValidationAnalysis(*arguments)
    from bids_cad.analysis.cross_validation import CrossValidationAnalysis

    return CrossValidationAnalysis(*arguments)
