"""The summary that the group level prints."""

from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.reports.findings import build_findings
from bids_cad.reports.pages import format_number, render_template
from bids_cad.reports.results import Results


def format_summary(files: AnalysisFiles) -> str:
    """Return the terminal summary of the finished analysis `files`."""
    results = Results(files)
    if not results.config["study"]:
        return render_template(
            "summary.txt",
            results=results,
            findings=build_findings(results),
            report=files["report"],
            pages=files.list_individual_reports(),
        ).rstrip()
    if results.config["study"] == "t-masking":
        return render_template("masking.txt", results=results, report=files["report"]).rstrip()
    cells = results.predictability.groupby(["confound", "metric", "harmonization"], sort=False)["mean"]
    table = cells.agg(lambda means: "/".join(map(format_number, means))).unstack(sort=False)
    table = table.rename_axis(index=[None, None], columns=None)
    return render_template("adjustment.txt", results=results, table=table, report=files["report"]).rstrip()
