"""The HTML report of a group analysis."""

from statistics import NormalDist
from typing import Any

import pandas as pd

from bids_cad.cohort.demographics import summarize_demographics
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import read_tsv, write_bytes, write_tsv
from bids_cad.design_matrix import SITE
from bids_cad.reports import citation
from bids_cad.reports.columns import group_roles
from bids_cad.reports.findings import build_findings
from bids_cad.reports.pages import build_data_uri, format_number, render_template, write_page
from bids_cad.reports.results import Results
from bids_cad.reports.scoring_findings import FLAG_DESCRIPTIONS


def write_group_report(results: Results, files: AnalysisFiles) -> None:
    """Write report.html and its figures to `files`, from the finished analysis `results`."""
    if results.config["study"] == "adjustment":
        template = "adjustment.html"
        context = _build_adjustment_context(files)
    elif results.config["study"] == "t-masking":
        template = "masking.html"
        context = _build_masking_context(results, files)
    elif results.has_output("verdict"):
        template = "group.html"
        context = _build_findings_context(results) | _build_audit_context(results, files)
    else:
        template = "scoring.html"
        context = _build_findings_context(results)
    origins = citation.Origins(**results.settings["origins"])
    methods, references = citation.resolve_citations(
        [
            citation.render_participant_methods(origins),
            citation.render_group_methods(results, context.get("performance")),
        ]
    )
    demographics = summarize_demographics(
        results.included.dropna(subset="label"), results.settings["confounds"], results.task
    )
    write_page(
        template,
        files["report"],
        name=files.name,
        results=results,
        config=results.config,
        metric=results.metric,
        view=results.view,
        demographics=_format_demographics(demographics),
        ids_with_report={path.stem for path in files.root.glob("sub-*.html")},
        individual_reports=_find_individual_reports(results, files),
        role_groups=group_roles(results.read_table("columns")) if results.has_output("columns") else [],
        methods=methods,
        references=references,
        **context,
    )


def _find_individual_reports(results: Results, files: AnalysisFiles) -> dict[str, str]:
    """Return the path, relative to the report, of each individual report that exists, by participant ID."""
    existing = set(files.list_individual_reports())
    paths = {
        key: files.get_individual_report_path(key) for key in results.cohort["participant_id"] if existing
    }
    return {
        key: path.relative_to(files.directory).as_posix() for key, path in paths.items() if path in existing
    }


def _build_findings_context(results: Results) -> dict[str, Any]:
    return {"findings": build_findings(results), "flag_descriptions": FLAG_DESCRIPTIONS}


def _build_audit_context(results: Results, files: AnalysisFiles) -> dict[str, Any]:
    # Matplotlib takes a second to import, and a rerun of a finished analysis draws nothing.
    from bids_cad.reports import brain_maps, effect_plots, flow, predictability_plots, score_plots, viewer
    from bids_cad.reports.figures import write_figures

    participants = results.included
    harmonization = results.config["harmonization"]
    figures, task_context = results.view.build_figures(files)
    figures["scores"] = score_plots.plot_scores(results.scores, results.metric)
    flow_table = flow.summarize_flow(results.cohort, results.task)
    write_tsv(flow_table, files["flow"])
    figures["flow"] = flow.plot_flow(flow_table)
    performance = task_context.get("performance")
    effect_map = None
    if len(results.tested_effects):
        figures["effects"] = effect_plots.plot_effects(results.tested_effects, results.view.effect_axis)
        effect_map = effect_plots.write_effect_map(results.tested_effects, files)
    has_clusters = bool(results.voxel_test) and not results.read_table("clusters").empty
    t_threshold = results.voxel_test["TThreshold"] if has_clusters else brain_maps.DISPLAY_T_THRESHOLD
    if confound_names := [row["confound"] for row in results.verdict["associations"]]:
        figures["confounds"] = results.view.plot_confounds(confound_names)
    if len(results.predictability_by_input):
        figures["predictability"] = predictability_plots.plot_predictability(
            results.predictability_by_input, harmonization
        )
    site_variance_shares = {}
    if SITE in confound_names and results.has_output("features_harmonized") and harmonization != "none":
        tables = {"before": results.features, "after": results.read_table("features_harmonized")}
        for stage, table in tables.items():
            features = results.select_included_rows(table)
            figures[f"features_{stage}"] = predictability_plots.plot_features(
                features, participants, stage.title()
            )
            site_variance_shares[stage] = predictability_plots.compute_site_variance_share(
                features, participants, results.task
            )
    return {
        "figures": write_figures(figures, files),
        "site_variance_shares": site_variance_shares,
        "viewer": viewer.build_viewer_data(files),
        "t_maps": brain_maps.write_t_map_figures(files, t_threshold),
        "display_t_threshold": t_threshold,
        "has_clusters": has_clusters,
        "flow": flow_table,
        "performance": performance,
        "effect_map": effect_map,
        "results_text": render_template(
            "group_results.md",
            results=results,
            performance=performance,
            flow_totals=flow.sum_over_sites(flow_table),
        ),
        "grad_cam": brain_maps.write_grad_cam_figures(files),
        "compute_bonferroni_threshold": lambda test_count: NormalDist().inv_cdf(1 - 0.025 / test_count),
    }


def _build_adjustment_context(files: AnalysisFiles) -> dict[str, Any]:
    from bids_cad.reports import study_plots

    png = study_plots.render_simulation_figure(read_tsv(files["simulation_densities"]))
    write_bytes(png, files["simulation_figure"])
    return {"figure": build_data_uri(png, "png"), "simulation": read_tsv(files["simulation"])}


def _build_masking_context(results: Results, files: AnalysisFiles) -> dict[str, Any]:
    from bids_cad.reports import brain_maps, study_plots

    selection_rates = results.read_table("selection_rates")
    pngs = {
        "masks_figure": study_plots.render_masks_figure(files["tmap_T1w"], selection_rates),
        "curves_figure": study_plots.render_curves_figure(results.read_table("trainings")),
    }
    for name, png in pngs.items():
        write_bytes(png, files[name])
    grad_cams = [
        (threshold, brain_maps.draw_grad_cam(files.get_grad_cam_path(threshold)).to_data_uri(), regions)
        for threshold, regions in results.read_table("gradcam_regions").groupby("threshold")
    ]
    return {name: build_data_uri(png, "png") for name, png in pngs.items()} | {"grad_cams": grad_cams}


def _format_demographics(table: pd.DataFrame) -> pd.DataFrame:
    """Merge each pair of columns NAME_mean and NAME_sd of `table` into one text column NAME."""
    stems = [column.removesuffix("_mean") for column in table if column.endswith("_mean")]
    for name in [stem for stem in stems if f"{stem}_sd" in table]:
        means = table[f"{name}_mean"]
        sds = table.pop(f"{name}_sd")
        magnitude = means.abs().mean()
        digits = 0 if magnitude >= 1000 else 1 if magnitude >= 10 else 2
        cells = [
            f"{format_number(mean, digits)} \N{PLUS-MINUS SIGN} {format_number(sd, digits)}"
            for mean, sd in zip(means, sds, strict=True)
        ]
        table = table.assign(**{f"{name}_mean": cells}).rename(columns={f"{name}_mean": name})
    return table.rename(columns={"site": "Site", "group": "Group", "n": "Participants"})
