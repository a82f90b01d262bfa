"""The entry point. Heavy libraries are imported only after the options are validated."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import replace

from bids_cad.cli.options import build_parser, build_settings
from bids_cad.cli.running import configure_logging, run_command
from bids_cad.config import Settings
from bids_cad.errors import UnknownLevelError
from bids_cad.execution.plugins import Plugin
from bids_cad.imaging.device import fall_back_to_cpu
from bids_cad.platforms import has_openmp_conflict

log = logging.getLogger(__name__)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`. An unknown analysis level has an exit code of its own."""
    parser = build_parser()
    parser.exit_on_error = False
    try:
        return parser.parse_args(argv)
    except argparse.ArgumentError as error:
        if error.argument_name == "level":
            raise UnknownLevelError(f"{error}. See {parser.prog} --help.") from None
        parser.error(str(error))


def _select_device(settings: Settings, level: str) -> str:
    """Return "cuda" or "cpu" for a run on this machine, and log which GPUs are used, or why none is."""
    requested = settings.resources.device
    uses_images = level == "participant" or settings.analysis_config.needs_scans
    computes_images = uses_images and not (settings.reports_only or settings.dry_run)
    if requested == "cpu" or (requested == "auto" and not computes_images):
        return "cpu"
    from bids_cad.execution.gpus import find_gpus, get_worker_limit

    gpus, failures = find_gpus()
    if not gpus:
        return fall_back_to_cpu(requested, failures)
    for failure in failures:
        log.warning("%s", failure.message)
    for gpu in gpus:
        log.info(
            "Computing on GPU %d (%s, %.0f GB free, %s mode), with a worker limit of %d.",
            gpu.index,
            gpu.name,
            gpu.free_bytes / 2**30,
            "exclusive" if gpu.is_exclusive else "shared",
            get_worker_limit(gpu),
        )
    return "cuda"


def _run_analysis_level(argv: Sequence[str] | None) -> None:
    arguments = _parse_arguments(argv)
    settings = build_settings(arguments)
    configure_logging(bool(arguments.verbose))
    if has_openmp_conflict() and settings.resources.omp_nthreads > 1:
        log.warning("--omp-nthreads is set to 1: on macOS, more threads can crash PyTorch and LightGBM.")
        settings = replace(settings, resources=replace(settings.resources, omp_nthreads=1))
    plugin = Plugin.read(settings.resources.use_plugin)
    plugin.check_work_dir(settings.work_dir)
    # A cluster's compute nodes may have CPUs, memory and GPUs that the submit host lacks.
    if not plugin.is_cluster:
        resources = settings.resources
        if not (settings.reports_only or settings.dry_run):
            log.info("Using %d cores and up to %.1f GB.", resources.nprocs, resources.mem_mb / 1024)
        device = _select_device(settings, arguments.level)
        settings = replace(settings, resources=replace(resources, device=device))
    if settings.registration == "fsl" and not (
        settings.no_process or settings.reports_only or settings.dry_run
    ):
        from bids_cad.workflows import fsl

        fsl.require_fsl()
    if arguments.level == "participant":
        from bids_cad.workflows.participant import run_participant_level

        run_participant_level(settings)
    else:
        from bids_cad.workflows.group import run_group_level

        run_group_level(settings)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `bids-cad` with the arguments `argv`, by default `sys.argv[1:]`, and return the exit code."""
    return run_command("bids-cad", lambda: _run_analysis_level(argv))
