"""The participant level: one anatomical workflow for each scan, and one report for each participant."""

import logging
import re
import shutil
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

from nipype import Node, Workflow

from bids_cad.cohort.freesurfer.recons import Recons
from bids_cad.cohort.scans.discovery import Scan, find_scans
from bids_cad.cohort.scans.validation import validate_dataset
from bids_cad.cohort.statuses import NOT_PROCESSED_STATUS, ScanState, ScanStatus
from bids_cad.config import Resources, Settings
from bids_cad.data import TISSUES
from bids_cad.derivatives import dataset
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.disk_array import split_rows
from bids_cad.errors import BadScanError, BidsCadError, CannotWriteError
from bids_cad.execution import runner
from bids_cad.execution.interfaces import CallableInterface
from bids_cad.execution.scratch import create_scratch_directory
from bids_cad.execution.workers import start_server
from bids_cad.execution.workflow import SingleUseWorkflow
from bids_cad.reports import citation
from bids_cad.reports.participant import write_participant_report
from bids_cad.workflows.interfaces import Measure
from bids_cad.workflows.scan_status import (
    ScanJob,
    check_scans_can_be_processed,
    collect_statuses,
    find_pending_jobs,
    format_processing_cost,
    require_current_version,
    resolve_registration_backend,
)

log = logging.getLogger(__name__)
# Participants in one workflow. Nipype's scheduling time is quadratic in the number of nodes.
BATCH_PARTICIPANT_COUNT = 250
# With many CPUs, a larger batch keeps them busy for longer before it drains.
MIN_BATCH_PARTICIPANTS_PER_CPU = 16


def init_participant_wf(
    jobs: list[ScanJob], reports: list[Path], resources: Resources, recons: Recons
) -> Workflow:
    """Build a workflow with one `init_anat_wf` for each of `jobs`, and one node for each path in `reports`.

    A report is written after all of its participant's jobs. Each node of a job has the attributes `job` and
    `rank`, the job's index, so that a scan in progress is finished before the next one starts.

    Args:
        recons: the FreeSurfer results that the reports compare our volumes with.
    """

    @cache
    def build_prototype(registration: str) -> Workflow:
        # niworkflows imports matplotlib, which a run without pending scans does not need.
        from bids_cad.workflows.anat import init_anat_wf

        prototype = init_anat_wf(registration, resources.device, resources.threads)
        # The derivatives go straight to the output directory, so nothing reads these fields.
        prototype.remove_nodes([prototype.get_node("outputnode")])
        return prototype

    anat_workflows = defaultdict(list)
    for rank, job in enumerate(jobs):
        # Cloning is several times faster than building, which validates each connection.
        name = f"{rank}_" + re.sub(r"\W", "_", job.files.name)
        anat_workflow = build_prototype(job.fingerprint["registration"]).clone(name)
        _assign_job(anat_workflow, job, rank)
        anat_workflows[job.files.report].append(anat_workflow)
    report_nodes = []
    connections = []
    for report_index, report in enumerate(reports):
        write_report = partial(write_participant_report, report, recons)
        interface = CallableInterface(dependency_count=len(anat_workflows[report]), function=write_report)
        report_node = Node(interface, f"report_{report_index}")
        report_nodes.append(report_node)
        connections += [
            (anat_workflow, report_node, [("measure.passed", f"after{index}")])
            for index, anat_workflow in enumerate(anat_workflows[report])
        ]
    workflow = SingleUseWorkflow("participant")
    workflow.add_nodes(report_nodes)
    workflow.connect(connections)
    return workflow


def _assign_job(anat_workflow: Workflow, job: ScanJob, rank: int) -> None:
    nodes = {name: anat_workflow.get_node(name) for name in anat_workflow.list_node_names()}
    for node in nodes.values():
        node.job = job
        node.rank = rank
    nodes["inputnode"].inputs.t1w = job.reused.get("t1w", job.source)
    if "mask" in job.reused:
        nodes["strip"].inputs.mask = job.reused["mask"]
        nodes["measure"].inputs.is_mask_reused = True
    tissues = [job.reused[tissue] for tissue in TISSUES if tissue in job.reused]
    nodes["measure"].inputs.trait_set(files=job.files, fingerprint=job.fingerprint, tissues=tissues)


def process_scans(settings: Settings, scans: list[Scan], compute: bool = True) -> dict[Scan, ScanStatus]:
    """Bring the derivatives and reports of `scans` up to date, and return the status of each scan.

    If `compute` is false, no scan is processed, and only reports are written.
    """
    files = {scan: ScanFiles(settings.output_dir, scan.path) for scan in scans}
    jobs, read_errors = find_pending_jobs(settings, scans)
    unfinished = {job.scan: NOT_PROCESSED_STATUS for job in jobs}
    if not compute:
        jobs = []
    require_current_version(settings, jobs)
    finished = [files[scan] for scan in scans if scan not in unfinished and scan not in read_errors]
    if finished:
        log.info("%d of %d scans are already finished.", len(finished), len(scans))
    with create_scratch_directory(settings.work_dir) as scratch_directory:
        if jobs:
            start_server()
        if jobs and not settings.skip_bids_validation:
            validate_dataset(settings.bids_dir, list(unfinished), scratch_directory)
        stale_reports = [
            scan_files.report
            for scan_files in finished
            if settings.reports_only or not scan_files.report.exists()
        ]
        reports = list(dict.fromkeys([*(job.files.report for job in jobs), *stale_reports]))
        if reports:
            _run_batches(settings, jobs, reports, unfinished, scratch_directory)
    origins = citation.Origins.from_scans(files.values())
    if origins.engines:
        dataset.write_methods(settings.output_dir, citation.render_participant_methods(origins))
        dataset.write_bibliography(settings.output_dir, citation.read_bibliography())
    return collect_statuses(settings, scans, read_errors, unfinished)


def _run_batches(
    settings: Settings,
    jobs: list[ScanJob],
    reports: list[Path],
    unfinished: dict[Scan, ScanStatus],
    scratch_directory: Path,
) -> None:
    """Run `jobs` and write `reports`, in batches of participants.

    A job's entry in `unfinished` is deleted once the scan has a record, and is otherwise set to its failure.
    """
    resources = settings.resources
    recons = Recons.from_settings(settings)
    jobs_by_report = defaultdict(list)
    for job in jobs:
        jobs_by_report[job.files.report].append(job)
    progress_labels = ("Processing", "scans") if jobs else ("Writing", "reports")
    with runner.show_progress(len(jobs or reports), *progress_labels) as progress_bar:

        def handle_success(node: Node) -> None:
            if isinstance(node.interface, Measure):
                del unfinished[node.job.scan]
                _remove_sibling_directories(node)
            if isinstance(node.interface, Measure) or not jobs:
                progress_bar.update()

        def handle_failure(node: Node, error: BidsCadError) -> None:
            if not hasattr(node, "job") or isinstance(error, CannotWriteError):
                raise error
            if isinstance(error, BadScanError):
                node.job.files.write_failure_record(node.job.fingerprint, str(error))
                del unfinished[node.job.scan]
            else:
                unfinished[node.job.scan] = ScanStatus(ScanState.FAILED, str(error))
            if resources.stop_on_first_crash:
                raise BidsCadError(f"{node.job.source}: {error}")
            log.warning("%s failed: %s", node.job.files.name, error)
            progress_bar.update()

        batch_size = max(BATCH_PARTICIPANT_COUNT, MIN_BATCH_PARTICIPANTS_PER_CPU * resources.nprocs)
        for batch in split_rows(len(reports), batch_size):
            batch_jobs = [job for report in reports[batch] for job in jobs_by_report[report]]
            workflow = init_participant_wf(batch_jobs, reports[batch], resources, recons)
            workflow.base_dir = str(scratch_directory)
            runner.run_workflow(workflow, resources, settings.output_dir, handle_success, handle_failure)
            shutil.rmtree(scratch_directory / workflow.name, ignore_errors=True)
    # Nipype skips the report node of a participant with a failed scan.
    for report in reports:
        if not report.exists():
            write_participant_report(report, recons)


def _remove_sibling_directories(node: Node) -> None:
    """Delete a scan's intermediate files. Nipype's `remove_node_directories` crashes after any failure."""
    node_directory = Path(node.output_dir())
    for directory in node_directory.parent.glob("*/"):
        if directory != node_directory:
            shutil.rmtree(directory, ignore_errors=True)


def run_participant_level(settings: Settings) -> None:
    """Process the selected scans and print a summary. Raise `BidsCadError` if any of them has no results."""
    scans = find_scans(settings.bids_dir, settings.selection, settings.part)
    if not scans:
        print(f"Part {settings.part} has no scans.")
        return
    settings = resolve_registration_backend(settings, scans)
    if not settings.reports_only:
        check_scans_can_be_processed(settings, scans)
    if settings.dry_run:
        print(format_processing_cost(len(find_pending_jobs(settings, scans)[0]), settings))
        return
    dataset.prepare_output_directory(settings.output_dir)
    statuses = process_scans(settings, scans, compute=not settings.reports_only)
    failures = {
        scan: status.message for scan, status in statuses.items() if status.state is not ScanState.FINISHED
    }
    finished = [ScanFiles(settings.output_dir, scan.path) for scan in scans if scan not in failures]
    qc_failures = {files.name: reasons for files in finished if (reasons := files.read_qc()["reasons"])}
    for name, reasons in qc_failures.items():
        log.warning("%s fails quality control: %s", name, " ".join(reasons))
    print(f"{len(finished) - len(qc_failures)} of {len(scans)} scans pass quality control.")
    print(f"Reports: {settings.output_dir / 'sub-*.html'}")
    if failures:
        lines = [f"  {settings.bids_dir / scan.path}: {reason}" for scan, reason in failures.items()]
        raise BidsCadError("\n".join([f"{len(failures)} of {len(scans)} scans have no results:", *lines]))
