"""--model: apply the options and the columns that a saved model was trained with."""

import dataclasses

from bids_cad.analysis.inference import InferenceAnalysis
from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.columns.variables import Variables, read_variables
from bids_cad.cohort.phenotypes.saved_condition import apply_saved_clauses
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.sources import Sources
from bids_cad.config import FEATURE_SOURCES, Settings
from bids_cad.data import ATLAS
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.scan import ALGORITHM_VERSION
from bids_cad.errors import UsageError
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.inference.sites import SiteCalibration
from bids_cad.reports.options import check_prevalence_applies
from bids_cad.workflows.scan_status import resolve_registration_backend

FEATURE_DESCRIPTIONS = {
    "atlas": "our own volumes",
    "freesurfer": "FreeSurfer's results",
    "files": "tables of features",
}


def read_inference_inputs(settings: Settings) -> tuple[Settings, Sources, Variables]:
    """Return `settings` with the options of `settings.model`, and the inputs read with its columns.

    Raise UsageError, before any scan is processed, if the model cannot score these inputs.
    """
    _check_analysis_directory(settings)
    metadata, _ = _read_model_files(settings)
    _check_feature_source(metadata, settings.analysis_config.features)
    _check_processing_is_supported(metadata)
    check_prevalence_applies(settings.report_options, metadata.task.name)
    analysis_config = dataclasses.replace(
        settings.analysis_config,
        features=metadata.features,
        models=tuple(metadata.models),
        harmonization=metadata.harmonization,
    )
    settings = dataclasses.replace(settings, analysis_config=analysis_config)
    sources = Sources(settings, as_written=not metadata.applies_sidecars)
    settings = _resolve_training_backend(settings, sources.scans, metadata)
    measures_etiv = analysis_config.features in FEATURE_SOURCES
    variables = read_variables(
        sources, settings.columns, measures_etiv, trained=metadata.columns, trained_task=metadata.task
    )
    metadata.check_labels(variables.label)
    return settings, sources, apply_saved_clauses(variables, metadata.where, sources.phenotypes)


def build_inference_analysis(cohort: Cohort, settings: Settings) -> InferenceAnalysis:
    """Return the analysis that scores `cohort` with `settings.model` and `settings.calibration`."""
    assert settings.model
    metadata, calibration = _read_model_files(settings)
    return InferenceAnalysis(cohort, settings.analysis_config, settings.model, metadata, calibration)


def _read_model_files(settings: Settings) -> tuple[ModelMetadata, SiteCalibration]:
    assert settings.model
    metadata, model_sha256 = ModelMetadata.read(settings.model)
    return metadata, SiteCalibration.read(settings.calibration, model_sha256)


def _check_analysis_directory(settings: Settings) -> None:
    analysis_directory = AnalysisFiles(settings.output_dir, settings.analysis).directory.resolve()
    for input_directory in (settings.model, settings.calibration):
        if input_directory and input_directory.resolve().is_relative_to(analysis_directory):
            raise UsageError(
                f"The results would replace {analysis_directory}, which this run reads. "
                "Name them with --analysis."
            )


def _check_feature_source(metadata: ModelMetadata, requested_source: str) -> None:
    """Without --features, the model's own source is used, unless that needs the names of files."""
    if metadata.features == requested_source or (requested_source == "none" and metadata.features != "files"):
        return
    option = "--features FILE..." if metadata.features == "files" else f"--features {metadata.features}"
    description = FEATURE_DESCRIPTIONS[metadata.features]
    raise UsageError(f"The model was trained on {description}, and takes no others. Use {option}")


def _check_processing_is_supported(metadata: ModelMetadata) -> None:
    processing = metadata.processing
    if not processing:
        return
    if processing["atlas"] != ATLAS or processing["algorithm"] > ALGORITHM_VERSION:
        raise UsageError(
            f"The model was trained on scans measured with the atlas {processing['atlas']}, by version "
            f"{processing['algorithm']} of the processing. This bids-cad has {ATLAS} and {ALGORITHM_VERSION}."
        )


def _resolve_training_backend(settings: Settings, scans: list[Scan], metadata: ModelMetadata) -> Settings:
    """Return `settings` with the registration backend and version of the training scans, if it had any."""
    if not metadata.processing:
        return settings
    backend = metadata.processing["registration"]
    algorithm = metadata.processing["algorithm"]
    settings = resolve_registration_backend(settings, scans, backend, algorithm)
    if settings.registration != backend:
        raise UsageError(
            f"The model was trained on scans registered by {backend}, and features from "
            f"{settings.registration} differ. Use --registration {backend}, and another output directory to "
            f"keep any results of {settings.registration}."
        )
    if settings.algorithm != algorithm:
        upgrade_step = (
            "Use a new output directory, where they will be processed as the model's were."
            if algorithm == ALGORITHM_VERSION
            else f"Train the model again on scans from version {settings.algorithm}, or use an output "
            "directory that the model's release wrote."
        )
        raise UsageError(
            f"The model was trained on scans from version {algorithm} of the processing, and those in "
            f"{settings.output_dir} are from version {settings.algorithm}. {upgrade_step}"
        )
    return settings
