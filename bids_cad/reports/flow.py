"""The flow of participants from the dataset to the analysis, as TRIPOD+AI asks for it."""

import textwrap

import pandas as pd
from matplotlib.figure import Figure

from bids_cad.cohort.statuses import ExclusionKind
from bids_cad.design_matrix import SITE
from bids_cad.reports.figures import BLUE, GREY
from bids_cad.tasks import PredictionTask

ANALYSED = "Analysed"
NOT_COUNTED = "Scored, but unlabelled or not independent of the model"
OTHER_REASONS = "Other reasons"
MAX_REASON_COUNT = 12
LINE_INCHES = 0.17
LINE_WIDTH = 52
MAX_COUNTS_LENGTH = 60
SINGULARS = {"cases": "case", "controls": "control", "participants": "participant"}


def summarize_flow(cohort: pd.DataFrame, task: PredictionTask) -> pd.DataFrame:
    """Return the content of flow.tsv: the rows of `cohort`, which is cohort.tsv, by `outcome` and `site`.

    `unused_scans` counts those participants' further scans. Before version 6, an outcome is the full reason.
    """
    labels = {kind.name.lower(): kind.value for kind in ExclusionKind}
    outcomes = cohort["exclusion"].map(labels) if "exclusion" in cohort else cohort["reason"]
    frequent = outcomes.value_counts().index[:MAX_REASON_COUNT]
    outcomes = outcomes.astype(object).where(outcomes.isin(frequent), OTHER_REASONS)
    outcomes[cohort["included"]] = NOT_COUNTED
    outcomes[cohort.get("counted", cohort["included"])] = ANALYSED
    order = dict.fromkeys([*labels.values(), *frequent, OTHER_REASONS, NOT_COUNTED, ANALYSED])
    unused = cohort.get("unused_scans", pd.Series(index=cohort.index, dtype=object))
    table = pd.DataFrame(
        {
            "outcome": pd.Categorical(outcomes, list(order)),
            SITE: cohort[SITE],
            **pd.get_dummies(task.name_groups(cohort["label"].astype(float))).iloc[:, ::-1],
            "unlabelled": cohort["label"].isna(),
            "unused_scans": unused.map(lambda names: len(str(names).split(", ")), "ignore").fillna(0),
        }
    )
    counts = table.groupby(["outcome", SITE], observed=True, dropna=False).sum().astype(int)
    return counts.reset_index().astype({"outcome": str})


def sum_over_sites(flow: pd.DataFrame) -> pd.DataFrame:
    """Return the counts in `flow`, the result of `summarize_flow`, indexed by outcome."""
    return flow.drop(columns=SITE).groupby("outcome", sort=False).sum()


def plot_flow(flow: pd.DataFrame) -> Figure:
    """Draw the flow diagram of `flow`, the result of `summarize_flow`."""
    totals = sum_over_sites(flow)
    excluded = totals.drop(index=ANALYSED)
    reasons = [f"Excluded: {excluded.drop(columns='unused_scans').sum(axis=None):,}"]
    for outcome, counts in excluded.iterrows():
        text = f"{textwrap.shorten(str(outcome), 100)}: {_format_counts(counts)}"
        reasons += textwrap.wrap(text, LINE_WIDTH, initial_indent="\N{BULLET} ", subsequent_indent="   ")
    if unused_count := totals["unused_scans"].sum():
        reasons.append(f"Repeat scans that were not used: {unused_count:,}")
    height = 1.35 + LINE_INCHES * len(reasons)
    figure = Figure((5.8, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 5.8), ylim=(0, height))
    axes.set_axis_off()
    for x, y, text, colour in (
        (0.15, height - 0.25, f"In the dataset: {_format_counts(totals.sum())}", BLUE),
        (1.3, height / 2, "\n".join(reasons), GREY),
        (0.15, 0.25, f"{ANALYSED}: {_format_counts(totals.loc[ANALYSED])}", BLUE),
    ):
        box = {"boxstyle": "square,pad=0.5", "facecolor": "white", "edgecolor": colour}
        axes.text(x, y, text, va="center", bbox=box, fontsize=9.5, parse_math=False)
    for start, end in (((0.6, height - 0.4), (0.6, 0.4)), ((0.58, height / 2), (1.24, height / 2))):
        axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": GREY})
    return figure


def _format_counts(counts: pd.Series) -> str:
    counts = counts.drop("unused_scans")
    parts = (
        f"{count:,} {SINGULARS.get(name, name) if count == 1 else name}"
        for name, count in counts.items()
        if count
    )
    return f"{counts.sum():,} ({textwrap.shorten(', '.join(parts), MAX_COUNTS_LENGTH, placeholder=' ...')})"
