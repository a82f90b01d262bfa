"""The group report, its methods text and its figures. test_end_to_end opens the pages with images."""

import io
import itertools
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, make_sham_labels, write_bids_dataset
from matplotlib.colors import to_rgb
from PIL import Image

from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import read_json, read_tsv, write_json, write_tsv
from bids_cad.reports import brain_maps, citation
from bids_cad.reports.figures import BLUE, ORANGE, render_figure
from bids_cad.reports.findings import build_findings
from bids_cad.reports.mosaic import SKY, VERMILION
from bids_cad.reports.results import Results

SPECIAL_STRINGS = ["<script>alert(1)</script>", "=1+1", "$\\x$ {{ 7 * 7 }} " + "long" * 30]


@pytest.mark.slow
def test_first_screen_has_the_findings_and_user_text_is_escaped_in_all_outputs(tmp_path, run, browser):
    rng = np.random.default_rng(0)
    participants = make_confounds(150, rng)
    labels = make_sham_labels(participants, rng)
    features = pd.DataFrame(
        make_confounded_features(participants, rng, 3) - 1.5 * labels[:, None], columns=SPECIAL_STRINGS
    )
    participants["site"] = participants["site"].map(
        dict(zip(["s0", "s1", "s2"], SPECIAL_STRINGS, strict=True))
    )
    participants = participants.assign(
        group=np.where(labels, *SPECIAL_STRINGS[:2]),
        participant_id=[f"sub-{i}" for i in range(149)] + ["@<b>"],
    )
    write_bids_dataset(tmp_path / "bids", [], participants.join(features).to_csv(sep="\t", index=False))
    options = ["group", "--features", "participants.tsv"]
    exit_code, output = run(*options, "--control", "=1+1")
    assert exit_code == 0, output
    analysis_directory = tmp_path / "out/group/main"
    assert run(*options, "--model", analysis_directory / "model", "--analysis", "scored")[0] == 0

    with browser(analysis_directory / "report.html") as page:
        box = page.locator("#answers").bounding_box()
        assert box["y"] + box["height"] < 720
        for answer in page.locator("dd").all_inner_texts():
            assert answer in " ".join(output.split())
        assert page.locator("dt").count() == 5
        text = page.text_content("body")
        assert all(name in text for name in (*SPECIAL_STRINGS, "not a medical device", "(Li et al., 2018)"))
        assert page.locator("script, b").count() == 0
    with browser(tmp_path / "out/group/scored/report.html") as page:
        assert all(name in page.text_content("body") for name in (*SPECIAL_STRINGS, "@<b>"))
        assert page.locator("script, b").count() == 0
    for path in tmp_path.glob("out/group/*/*.tsv"):
        assert not [
            cell for line in path.read_text().splitlines() for cell in line.split("\t") if cell[0] in "=@"
        ], path
    assert (analysis_directory / "figures/roc.pdf").read_bytes().startswith(b"%PDF")
    assert b"Type3" not in (analysis_directory / "figures/roc.pdf").read_bytes()


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ({"confounds_predictable": ["site"]}, "site (balanced accuracy 0.38, against a chance of 0.05)"),
        ({"confounds_predictable": ["age"]}, "age (30% of its variance)"),
        ({"misled_by": ["age"], "against_the_grain": {"age": {"auc": 0.31}}}, "the AUC falls to 0.31"),
        (
            {"held_out_sites": {"auc_deconfounded": 0.55, "auc_deconfounded_low": 0.4}},
            "sites the AUC is 0.55",
        ),
        ({"sensitivity_checks": [{"columns": ["euler"], "passed": False}]}, "not survive balancing euler"),
        ({}, None),
    ],
)
def test_the_first_screen_states_each_failed_check_with_its_figures(tmp_path, failure, expected):
    files = AnalysisFiles(tmp_path, "main")
    shutil.copytree(Path(__file__).parent / "data/analysis_v3", files.directory)
    verdict = read_json(files["verdict"])
    verdict["models"]["selected"] |= {"confounds_predictable": [], "misled_by": []} | failure
    write_json(verdict, files["verdict"])
    rows = [
        ("shrink", "site", "bac", 0.38, 0.05),
        ("shrink", "site", "bac", 0.2, 0.05),
        ("none", "site", "bac", 0.9, 0.05),
        ("shrink", "age", "fuv", 0.7, 1),
        ("shrink", "age", "fuv", 0.9, 1),
    ]
    columns = ["harmonization", "confound", "metric", "mean", "chance"]
    write_tsv(pd.DataFrame(rows, columns=columns), files["predictability"])
    answer = build_findings(Results(files)).get("Did any check fail?")
    assert answer is None if expected is None else expected in answer


def test_citation_keys_are_resolved_and_other_text_is_unchanged():
    text, references = citation.resolve_citations(
        ["As in @touvron2019,\nby X [@combat-gam] [after @freesurfer]; a@combat @me."]
    )
    assert text == [
        "As in Touvron et al. (2019), by X (Pomponio et al., 2020) (after Fischl, 2012); a@combat @me."
    ]
    assert references[0] == "Fischl, B. (2012). FreeSurfer. NeuroImage, 62, 774\N{EN DASH}781."
    assert len(references) == 3


def test_every_bibliography_entry_is_formatted_with_authors_year_and_source():
    keys = [
        line.partition("{")[2][:-1] for line in citation.read_bibliography().splitlines() if line[0] == "@"
    ]
    (text,), references = citation.resolve_citations([" ".join(f"[@{key}]" for key in keys)])
    assert "@" not in text
    assert len(references) == len(keys) > 0
    assert (
        "Ke, G. et al. (2017). LightGBM: a highly efficient gradient boosting decision tree. "
        "Advances in Neural Information Processing Systems, 30."
    ) in references


@pytest.fixture
def stored_analysis(tmp_path):
    files = AnalysisFiles(tmp_path, "main")
    shutil.copytree(Path(__file__).parent / "data/analysis_v3", files.directory)
    return files


def render_methods(files):
    return " ".join(citation.render_group_methods(Results(files)).split())


def test_methods_mention_families_only_if_included_participants_share_one(stored_analysis):
    assert "Relatives" not in render_methods(stored_analysis)
    cohort = read_tsv(stored_analysis["cohort"])
    included_rows = cohort.index[cohort["included"]]
    cohort["family_id"] = pd.Series(["a", "b"], included_rows[:2])
    write_tsv(cohort, stored_analysis["cohort"])
    assert "Relatives" not in render_methods(stored_analysis)
    cohort["family_id"] = pd.Series(["a", "a", "b", "b", "b", "c"], included_rows[:6])
    write_tsv(cohort, stored_analysis["cohort"])
    expected = "Relatives and rescans (5 participants in 2 families) were kept together in every split"
    assert expected in render_methods(stored_analysis)


def test_methods_mention_imputation_only_if_cells_are_missing(stored_analysis):
    assert "imputed" not in render_methods(stored_analysis)
    features = read_tsv(stored_analysis["features"])
    features.iloc[:3, 1] = np.nan
    write_tsv(features, stored_analysis["features"])
    assert "Missing feature values (3 in all) were imputed from the training" in render_methods(
        stored_analysis
    )
    write_json(stored_analysis.read_settings() | {"algorithm": 4}, stored_analysis["settings"])
    assert "were imputed by random draws from a Gaussian copula" in render_methods(stored_analysis)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("t_value", "expected_sign"), [(-8, -1), (8, 1), (2, 0), (0, 0)])
def test_glass_brain_shows_suprathreshold_voxels_with_their_sign_and_side(tmp_path, t_value, expected_sign):
    affine = nib.affines.from_matvec(4 * np.eye(3), [-96, -132, -78])
    t_map = np.zeros((49, 58, 49), np.float32)
    t_map[10:18, 24:32, 16:24] = t_value  # The left hemisphere: x is from -56 to -28 mm.
    nib.Nifti1Image(t_map, affine).to_filename(tmp_path / "t.nii")
    figure = brain_maps.plot_glass_brain(tmp_path / "t.nii", threshold=3, is_signed=True)
    pixels = np.asarray(Image.open(io.BytesIO(render_figure(figure, dpi=50))), int)
    red_minus_blue = pixels[..., 0] - pixels[..., 2]
    # The panels are left sagittal, coronal, right sagittal and axial, followed by the colour bar.
    width = pixels.shape[1]
    left_panel = red_minus_blue[:, : width // 4]
    right_panel = red_minus_blue[:, width // 2 : 2 * width // 3]
    assert set(np.sign(left_panel[np.abs(left_panel) > 100])) == {expected_sign} - {0}
    assert np.abs(right_panel).max() < 100


# Machado et al. 2009, at full severity, on linear RGB.
DEFICIENCY_MATRICES = {
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def compute_min_colour_distance(*colours):
    linear = np.array(colours) ** 2.2
    perceived = [
        (linear @ np.transpose(matrix)).clip(0, 1) ** (1 / 2.2) for matrix in DEFICIENCY_MATRICES.values()
    ]
    return min(np.linalg.norm(a - b) for pair in perceived for a, b in itertools.combinations(pair, 2))


@pytest.mark.parametrize("cool", [to_rgb(BLUE), np.divide(SKY, 255)])
@pytest.mark.parametrize("warm", [to_rgb(ORANGE), np.divide(VERMILION, 255)])
def test_opposing_colours_differ_under_colour_vision_deficiency(cool, warm):
    assert compute_min_colour_distance(to_rgb("tab:red"), to_rgb("tab:green")) < 0.2
    assert compute_min_colour_distance(cool, warm) > 0.5
