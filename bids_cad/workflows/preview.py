"""--dry-run: describe what a run would do, and write nothing."""

import math
from pathlib import Path

from bids_cad.analysis.base import Analysis
from bids_cad.audit.scorer import MIN_EFFECTIVE_N
from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.demographics import summarize_demographics
from bids_cad.config import Settings
from bids_cad.reports.columns import group_roles
from bids_cad.reports.pages import render_template
from bids_cad.size_limits import estimate_memory_gb
from bids_cad.workflows.scan_status import format_processing_cost

STARTUP_SECONDS = 10


def format_cost(analysis: Analysis, settings: Settings) -> str:
    """Return the estimated time and memory of the tasks of `analysis`, as sentences."""
    tasks = analysis.build_tasks(Path(), "cpu").values()
    core_count = settings.resources.nprocs
    minutes = (STARTUP_SECONDS + sum(task.seconds for task in tasks) / core_count) / 60
    duration = f"{math.ceil(minutes)} min" if minutes < 120 else f"{minutes / 60:.0f} hours"
    main_gb = estimate_memory_gb(*analysis.cohort.features.shape)
    memory = f", with up to {max(main_gb, *(task.mem_gb for task in tasks)):.1f} GB for each" if tasks else ""
    return (
        f"Estimated cost of the analysis: about {duration} on {core_count} cores{memory}.{analysis.cost_note}"
    )


def format_preview(analysis: Analysis, settings: Settings) -> str:
    """Return the text of a dry run: the cohort, the columns' roles, the overlap and the estimated cost."""
    cohort = analysis.cohort
    processing_cost = format_processing_cost(cohort.pending_count, settings) if cohort.pending_count else ""
    if settings.model:
        return _format_inference_preview(cohort, processing_cost)
    scorer = cohort.task.build_scorer(cohort.labels, cohort.confounds, cohort.groups)
    return render_template(
        "preview.txt",
        cohort=cohort,
        role_groups=group_roles(cohort.roles),
        demographics=summarize_demographics(cohort.included, list(cohort.confounds), cohort.task),
        associations=scorer.compute_associations(),
        effective_n=scorer.effective_n,
        least_n=MIN_EFFECTIVE_N,
        at_one_class_sites=scorer.count_unbalanced_rows(),
        processing=processing_cost,
        cost=format_cost(analysis, settings),
    ).rstrip()


def _format_inference_preview(cohort: Cohort, processing_cost: str) -> str:
    headline = f"{len(cohort.scans)} of {len(cohort.table)} participants can be scored."
    return "\n".join(filter(None, [headline, processing_cost, "Nothing was written."]))
