"""The group level: read the tables, select and process the scans, evaluate, write the outputs and report."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from bids_cad.cohort.builder import build_cohort
from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.columns.variables import read_variables
from bids_cad.cohort.feature_loader import FeatureLoader
from bids_cad.cohort.freesurfer.agreement import summarize_agreement
from bids_cad.cohort.inputs import CohortInputs
from bids_cad.cohort.logs import suppress_log
from bids_cad.cohort.overrides import read_overrides
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.selection import ScanSelection, select_scans, update_selection
from bids_cad.cohort.sources import Sources
from bids_cad.cohort.statuses import ScanStatus
from bids_cad.config import FEATURE_SOURCES, ReportOptions, Resources, Settings
from bids_cad.derivatives import dataset
from bids_cad.derivatives.group import ALGORITHM_VERSION, AnalysisFiles
from bids_cad.derivatives.writing import compute_json_sha256, remove_files, write_tsv
from bids_cad.errors import BidsCadError, MissingInputError, UsageError
from bids_cad.execution.runner import run_in_batches
from bids_cad.execution.workers import IMAGE_MODULES, TABLE_MODULES, start_server
from bids_cad.reports import citation
from bids_cad.reports.group import write_group_report
from bids_cad.reports.options import (
    check_prevalence_applies,
    check_report_options,
    merge_report_options,
    read_report_options,
    write_report_options,
)
from bids_cad.reports.results import Results
from bids_cad.reports.summary import format_summary
from bids_cad.workflows.analyses import choose_analysis_kind
from bids_cad.workflows.analysis_record import (
    build_fingerprint,
    compute_input_hash,
    encode_cohort_details,
    encode_requested_config,
)
from bids_cad.workflows.participant import process_scans
from bids_cad.workflows.scan_status import (
    get_scan_statuses,
    has_earlier_version,
    resolve_registration_backend,
)

log = logging.getLogger(__name__)
MAX_LISTED_PARTICIPANTS = 5
# Fewer individual reports take less time than a worker needs to start and to read the analysis.
MIN_PAGES_PER_WORKER = 50


def run_group_level(settings: Settings) -> None:
    """Run, preview (--dry-run) or only report (--reports-only) the analysis that `settings` describes."""
    files = AnalysisFiles(settings.output_dir, settings.analysis)
    if settings.dry_run:
        _print_preview(read_cohort_inputs(settings))
        return
    if settings.reports_only:
        if not files.is_complete():
            raise MissingInputError(f"{files.directory} holds no finished analysis to report on.")
        with files.lock():
            _store_report_options(settings.report_options, files)
            _write_reports(files, settings.resources)
            print(format_summary(files))
        return
    inputs = read_cohort_inputs(settings)
    if has_earlier_version(inputs.settings):
        # This raises UsageError, before anything is written, if the cohort needs an unprocessed scan.
        with suppress_log():
            complete_selection(select_scans(inputs), partial(get_scan_statuses, inputs.settings))
    dataset.prepare_output_directory(settings.output_dir)
    with files.lock(shared=settings.part is not None):
        _update_analysis(inputs, files)
        if settings.part:
            print(
                f"Part {settings.part} is done. After the last, run this with --no-process in "
                "place of --part."
            )
            return
        if _store_report_options(settings.report_options, files) or not files["report"].exists():
            _write_reports(files, settings.resources)
        print(format_summary(files))


def _write_reports(files: AnalysisFiles, resources: Resources) -> None:
    """Write any individual reports of the finished analysis `files`, and then its own report."""
    results = Results(files)
    if results.supports_individual_reports and (
        results.config["is_scoring"] or results.options.individual_reports is not None
    ):
        from bids_cad.reports import individual

        participant_ids = individual.list_report_participants(results)
        write_pages = partial(individual.write_individual_reports, files)
        run_in_batches(write_pages, participant_ids, MIN_PAGES_PER_WORKER, resources)
    write_group_report(results, files)


def _store_report_options(requested: ReportOptions, files: AnalysisFiles) -> bool:
    """Merge `requested` into the options of the finished analysis `files`, and return whether they changed.

    If they did, the report is removed first, so that an interrupted run does not leave one that is outdated.
    """
    stored = read_report_options(files)
    options = merge_report_options(stored, requested)
    if options == stored:
        return False
    results = Results(files)
    if requested.individual_reports is not None and not results.supports_individual_reports:
        raise UsageError(
            f"--individual-reports: {files.directory} has no model of this release. Run the analysis again."
        )
    check_prevalence_applies(requested, results.task.name)
    levels = [level for class_levels in results.class_levels.values() for level in class_levels]
    check_report_options(requested, levels, results.cohort["participant_id"])
    remove_files([files["report"]])
    write_report_options(options, files)
    return True


def read_cohort_inputs(settings: Settings) -> CohortInputs:
    """Find the scans, read the tables and assign the columns' roles. No scan is processed."""
    rules = choose_analysis_kind(settings).cohort_rules
    if settings.model:
        # Importing the model's classes takes seconds.
        from bids_cad.workflows.saved import read_inference_inputs

        settings, sources, variables = read_inference_inputs(settings)
    else:
        sources = Sources(settings)
        if settings.analysis_config.needs_scans:
            settings = resolve_registration_backend(settings, sources.scans)
        measures_etiv = settings.analysis_config.features in FEATURE_SOURCES
        variables = read_variables(sources, settings.columns, measures_etiv, rules.matches_by_default)
    overrides = {}
    if path := settings.tables.qc_override:
        overrides = read_overrides(path, settings, sources.phenotypes.participant_index, sources.scans)
    return CohortInputs(settings, sources, variables, rules, overrides)


def complete_selection(
    selection: ScanSelection, get_statuses: Callable[[list[Scan]], Mapping[Scan, ScanStatus]]
) -> ScanSelection:
    """Supply the scans that `selection` requires, and select again, until it requires no more.

    `get_statuses` returns the status of each scan that it is passed. It may process them first.
    """
    loader = FeatureLoader(selection.inputs)
    while scans := selection.required_scans:
        scans_to_process = [scan for scan in scans if loader.needs_derivatives(scan)]
        statuses = get_statuses(scans_to_process) if scans_to_process else {}
        selection = update_selection(
            selection, {scan: loader.read_features(scan, statuses) for scan in scans}
        )
    return selection


def build_expected_cohort(selection: ScanSelection) -> Cohort:
    """Return the cohort that follows from `selection` if each unprocessed scan passes. Nothing is written."""
    return build_cohort(complete_selection(selection, partial(get_scan_statuses, selection.inputs.settings)))


def _print_preview(inputs: CohortInputs) -> None:
    from bids_cad.workflows.preview import format_preview

    settings = inputs.settings
    cohort = build_expected_cohort(select_scans(inputs))
    _log_cohort(cohort)
    print(format_preview(choose_analysis_kind(settings).build_analysis(cohort, settings), settings))


def _update_analysis(inputs: CohortInputs, files: AnalysisFiles) -> None:
    """Run the analysis, unless `files` already holds one with the same options and inputs."""
    settings = inputs.settings
    requested_config = encode_requested_config(settings, inputs.variables.columns)
    stored_record = files.read_finished_settings()
    if stored_record:
        _check_stored_config(stored_record, requested_config, settings, files)

    levels = [*inputs.variables.columns.control, *inputs.variables.columns.case]
    if not settings.model:
        # The participants are known only once their scans are processed, which may take hours.
        check_report_options(ReportOptions(class_names=settings.report_options.class_names), levels, [])
    selection = select_scans(inputs)
    if choose_analysis_kind(settings).logs_cost and (not stored_record or settings.overwrite):
        _log_cost(selection)
    process = partial(process_scans, settings, compute=not settings.no_process)
    cohort = build_cohort(complete_selection(selection, process))
    _log_cohort(cohort)
    _log_exclusions(cohort)
    if not settings.model:
        check_report_options(settings.report_options, levels, cohort.table["participant_id"])

    fingerprint = build_fingerprint(requested_config, cohort, settings)
    if stored_record and not fingerprint.items() <= stored_record.items():
        _require_overwrite(settings, files, "other participants, scans or values")
    elif stored_record and files.is_complete():
        log.info("This analysis is already finished.")
        return
    _run_analysis(inputs, cohort, fingerprint, files)


def _run_analysis(
    inputs: CohortInputs, cohort: Cohort, fingerprint: dict[str, Any], files: AnalysisFiles
) -> None:
    """Run the analysis's tasks, and write its outputs. With --part, only that shard's tasks are run."""
    settings = inputs.settings
    start_server(IMAGE_MODULES if settings.analysis_config.uses_torch else TABLE_MODULES)
    from bids_cad.execution.tasks import NipypeExecutor

    # The name depends on all that the results do, so an interrupted run finds its finished tasks.
    relative_path = os.path.relpath(files.directory.resolve(), settings.work_dir.resolve())
    task_directory = settings.work_dir / f"group-{compute_json_sha256([fingerprint, relative_path])[:16]}"
    analysis = choose_analysis_kind(settings).build_analysis(cohort, settings)
    tasks = analysis.build_tasks(task_directory, settings.resources.device)
    results = NipypeExecutor(task_directory, settings).run(tasks)
    _check_inputs_unchanged(cohort, settings, fingerprint["inputs"], task_directory)
    if settings.part:
        return
    analysis.write_outputs(analysis.collect_results(results), files)
    write_tsv(cohort.roles, files["columns"])
    agreement = summarize_agreement(cohort.scans, settings.output_dir, inputs.sources.recons)
    if agreement is not None:
        write_tsv(agreement, files["agreement"])
    dataset.write_bibliography(settings.output_dir, citation.read_bibliography())
    files.write_settings(fingerprint | encode_cohort_details(cohort))
    shutil.rmtree(task_directory, ignore_errors=True)


def _check_stored_config(
    stored_record: dict[str, Any], requested_config: dict[str, Any], settings: Settings, files: AnalysisFiles
) -> None:
    """Require --overwrite if `stored_record` has another algorithm version or other options."""
    changed_keys = [
        key for key, value in requested_config.items() if value != stored_record["asked"].get(key)
    ]
    if stored_record["algorithm"] != ALGORITHM_VERSION:
        _require_overwrite(settings, files, "the methods of another version (--reports-only still shows it)")
    elif changed_keys:
        _require_overwrite(settings, files, f"other settings ({', '.join(changed_keys)})")


def _require_overwrite(settings: Settings, files: AnalysisFiles, difference: str) -> None:
    if not settings.overwrite:
        raise UsageError(
            f"{files.directory} holds a finished analysis with {difference}. "
            "Keep it by giving this one another name with --analysis, or replace it with --overwrite."
        )


def _check_inputs_unchanged(
    cohort: Cohort, settings: Settings, input_hash: str, task_directory: Path
) -> None:
    """Discard the tasks' results if another job reprocessed a scan, or replaced the model, meanwhile."""
    expected = {"registration": settings.registration, "algorithm": settings.algorithm}
    has_same_backend = all(expected.items() <= files.fingerprint.items() for files in cohort.files)
    if not has_same_backend or compute_input_hash(cohort, settings) != input_hash:
        shutil.rmtree(task_directory, ignore_errors=True)
        raise BidsCadError(
            "Another job changed the scans' derivatives, or the model, during this analysis. "
            "Run it again once that job has ended."
        )


def _log_cost(selection: ScanSelection) -> None:
    """Log the estimated cost of the analysis, before the processing of scans, which can itself take hours."""
    from bids_cad.workflows.preview import format_cost

    settings = selection.inputs.settings
    # The cohort is built again once its scans are processed, and logs its findings then.
    with suppress_log():
        analysis = choose_analysis_kind(settings).build_analysis(build_expected_cohort(selection), settings)
        cost = format_cost(analysis, settings)
    log.info("%s", cost)


def _log_cohort(cohort: Cohort) -> None:
    columns = cohort.columns
    groups = cohort.task.name_groups(cohort.included["label"].astype(float))
    levels = {"cases": columns.case or ["none"], "controls": columns.control or ["none"]}
    counts = [
        f"{count} {name} ({', '.join(levels[name])})" if name in levels else f"{count} {name}"
        for name, count in groups.value_counts(sort=False)[::-1].items()
    ]
    log.info(
        "%s: %s. Site: %s. Confounds: %s.",
        columns.target,
        " and ".join(counts),
        ", ".join(columns.site or ["none"]),
        ", ".join(columns.confounds or ["none"]),
    )


def _log_exclusions(cohort: Cohort) -> None:
    excluded = cohort.table[~cohort.table["included"]]
    for reason, participant_ids in excluded.groupby("reason")["participant_id"]:
        listing = ", ".join(participant_ids[:MAX_LISTED_PARTICIPANTS])
        if len(participant_ids) > MAX_LISTED_PARTICIPANTS:
            listing += f" and {len(participant_ids) - MAX_LISTED_PARTICIPANTS} more"
        log.warning("Left out %s: %s", listing, reason)
