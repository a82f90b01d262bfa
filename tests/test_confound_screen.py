"""Confounds and families that are detected from the data alone."""

import json

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, read_cohort_with_options, write_bids_dataset
from scipy import stats
from scipy.special import expit

from bids_cad.analysis.prediction_audit import PredictionAudit
from bids_cad.cohort.screen.dependence import DiagnosisTest, FeatureTest
from bids_cad.config import AnalysisConfig
from bids_cad.derivatives.writing import read_tsv, write_text

ROW_COUNT = 240
IDS = pd.Index([f"sub-{number:03}" for number in range(ROW_COUNT)], name="participant_id")


class Study:
    """Noise in 12 features, and any effects that a test adds."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.features = self.rng.normal(10, 1, (ROW_COUNT, 12))
        self.participants = pd.DataFrame({"age": self.rng.normal(60, 8, ROW_COUNT).round(1)}, IDS)
        self.labels = np.arange(ROW_COUNT) % 2 == 1

    def add_confound(self, name, values, risk):
        """`values` go in the table. Their standardized `risk` moves the labels and the features."""
        self.participants[name] = values
        self.labels = self.rng.random(ROW_COUNT) < expit(1.5 * risk)
        self.features += 0.6 * risk[:, None]
        return self

    def write(self, directory):
        participants = self.participants.assign(group=np.where(self.labels, "AD", "HC"))
        write_bids_dataset(directory, [], participants.to_csv(sep="\t", na_rep="n/a"))
        pd.DataFrame(self.features, IDS).add_prefix("roi").to_csv(directory / "x.csv")

    def read_cohort(self, directory, *options):
        self.write(directory)
        return read_cohort_with_options(directory, "--features", "x.csv", *options)


def draw_confounded_study(form, name="zq"):
    study = Study()
    codes = study.rng.integers(0, 8, ROW_COUNT)
    number = study.rng.normal(size=ROW_COUNT)
    by_code = np.array([1.5, -1.5, 0.5, -1, 1, -0.5, 1.2, -1.2])[codes]
    values, risk = {
        "text": (np.array([*"abcdefgh"])[codes], by_code),
        "codes": (codes, by_code),
        "binary": (codes % 2, 1 - 2.0 * (codes % 2)),
        "number": (number, number),
        "skewed": (np.exp(2 * number), number),
        "U-shaped": (number, np.abs(number) / 0.6 - 1.3),
        "date": ((pd.Timestamp("2015-01-01") + pd.to_timedelta((300 * number).round(), "D")).date, number),
    }[form]
    return study.add_confound(name, values, risk)


def get_role(cohort, name):
    return cohort.roles.set_index("column")["role"][name]


def score_mean_feature(cohort, sign=1):
    """Return the row of scores.tsv for a classifier that averages the features."""
    outputs = {"selected": sign * cohort.features.mean(axis=1).to_numpy()}
    return PredictionAudit(cohort, AnalysisConfig()).audit.score_outputs(outputs).iloc[0]


@pytest.mark.parametrize(
    ("form", "role"),
    [
        ("text", "site"),
        ("codes", "site"),
        *((form, "confound") for form in ("binary", "number", "skewed", "U-shaped")),
    ],
)
def test_a_confound_is_balanced_under_any_name(tmp_path, form, role):
    cohort = draw_confounded_study(form).read_cohort(tmp_path)
    assert get_role(cohort, "zq") == role
    scores = score_mean_feature(cohort)
    assert scores["auc"] > 0.68
    assert scores["auc_deconfounded"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("form", "options"), [("text", ["--confounds", "age"]), ("number", ["--confounds", "age"]), ("date", [])]
)
def test_a_signal_that_depends_on_an_unbalanced_confound_is_confounded(tmp_path, form, options):
    cohort = draw_confounded_study(form).read_cohort(tmp_path, *options)
    scores = score_mean_feature(cohort)
    assert (list(cohort.confounds), scores["verdict"]) == (["age"], "confounded")
    assert scores["auc_deconfounded_low"] > 0.5
    assert "zq" in scores["reason"]


@pytest.mark.parametrize("name", ["age", "ICV"])
def test_an_omitted_age_or_head_size_that_hardly_varies_within_a_class_gives_no_signal(tmp_path, name):
    study = Study(1)
    risk = study.labels + 0.05 * study.rng.normal(size=ROW_COUNT)
    study.participants = pd.DataFrame({name: (60 + 20 * risk) * (1 if name == "age" else 20_000)}, IDS)
    study.features += 0.4 * risk[:, None]
    cohort = study.read_cohort(tmp_path, "--confounds")
    assert list(cohort.omitted) == [name]
    assert "known to affect the brain" in cohort.roles.set_index("column")["reason"][name]
    row = score_mean_feature(cohort)
    assert row["auc_deconfounded_low"] > 0.5
    assert row["verdict"] == "inconclusive"


def test_a_disease_survives_an_unbalanced_confound(tmp_path):
    study = draw_confounded_study("number")
    study.features += 0.6 * study.labels[:, None]
    scores = score_mean_feature(study.read_cohort(tmp_path, "--confounds", "age"))
    assert (scores["verdict"], scores["sensitivity_checks"][0]["columns"]) == ("signal", ["zq"])


def test_participants_who_share_a_family_placeholder_are_all_screened(tmp_path):
    study = draw_confounded_study("number")
    study.participants["family_id"] = ["F1", "F1", "F2", "F2"] + ["0"] * (ROW_COUNT - 4)
    assert get_role(study.read_cohort(tmp_path), "zq") == "confound"


def test_an_ignored_column_is_not_screened(tmp_path):
    cohort = draw_confounded_study("number").read_cohort(tmp_path, "--ignore-columns", "z*")
    assert (list(cohort.confounds), list(cohort.omitted), get_role(cohort, "zq")) == (["age"], [], "ignored")


def test_consequences_of_the_disease_are_not_balanced(tmp_path):
    study = Study()
    severity = study.labels * study.rng.uniform(0.5, 1.5, ROW_COUNT)
    study.features -= severity[:, None]
    study.participants["zq"] = (29 - 5 * severity + study.rng.normal(size=ROW_COUNT)).round()
    study.participants["zr"] = np.where(severity > 0.9, "donepezil", "untreated")
    # It follows the brain among the controls too, and only its name protects it.
    study.participants["MMSE"] = (3 * study.features.mean(1)).round()
    cohort = study.read_cohort(tmp_path)
    assert (list(cohort.confounds), list(cohort.omitted)) == (["age"], [])
    assert score_mean_feature(cohort, sign=-1)["verdict"] == "signal"


def test_a_column_that_predicts_the_features_and_not_the_diagnosis_is_ignored(tmp_path):
    study = draw_confounded_study("number")
    study.labels = np.arange(ROW_COUNT) % 2 == 1
    assert get_role(study.read_cohort(tmp_path), "zq") == "ignored"


def test_one_of_two_redundant_columns_is_balanced_and_a_second_confound_is_found(tmp_path):
    study = Study()
    first, second = study.rng.normal(size=(2, ROW_COUNT))
    study.add_confound("za", first, (first + second) / 1.2)
    study.participants = study.participants.assign(zb=12 * first, zc=second)
    assert sorted(study.read_cohort(tmp_path).confounds) in (["age", "za", "zc"], ["age", "zb", "zc"])


@pytest.mark.parametrize(
    ("missing_count", "included_count", "verdict"), [(6, 234, "confounded"), (60, 240, "inconclusive")]
)
def test_a_confound_with_missing_values_gives_no_signal_and_costs_few_participants(
    tmp_path, missing_count, included_count, verdict
):
    study = draw_confounded_study("number")
    study.participants.loc[IDS[:missing_count], "zq"] = np.nan
    cohort = study.read_cohort(tmp_path)
    assert (len(cohort.included), score_mean_feature(cohort)["verdict"]) == (included_count, verdict)
    assert set(cohort.table["reason"].dropna()) <= {"No value for zq."}


@pytest.mark.parametrize("source", ["table", "sidecars", "unlisted"])
def test_scanners_that_hold_one_class_each_are_inconclusive(tmp_path, source):
    study = Study()
    scanners = 2 * study.labels + study.rng.integers(0, 2, ROW_COUNT)
    study.features += 0.7 * scanners[:, None]
    if source == "sidecars":
        write_bids_dataset(tmp_path, list(IDS))
        for participant, is_case in zip(IDS, study.labels, strict=True):
            sidecar = json.dumps({"RepetitionTime": 2.3 if is_case else 1.9})
            write_text(sidecar, tmp_path / participant / "anat" / f"{participant}_T1w.json")
    else:
        study.participants["scanner" if source == "table" else "zq"] = np.array([*"abcd"])[scanners]
    scores = score_mean_feature(study.read_cohort(tmp_path))
    assert (scores["auc"] > 0.9, scores["verdict"]) == (True, "inconclusive")


def test_an_unlisted_scanner_that_holds_only_some_of_the_cases_gives_no_signal(tmp_path):
    study = Study()
    has_second_scanner = study.labels & (study.rng.random(ROW_COUNT) < 0.6)
    study.features += has_second_scanner[:, None]
    study.participants["zq"] = np.where(has_second_scanner, "b", "a")
    scores = score_mean_feature(study.read_cohort(tmp_path))
    assert (scores["auc_deconfounded_low"] > 0.5, scores["verdict"]) == (True, "inconclusive")


def test_a_family_column_is_found_by_the_similarity_of_relatives_and_a_rounded_number_is_not(tmp_path):
    study = Study()
    families = study.rng.permutation(ROW_COUNT) // 2
    study.labels = families % 2 == 1
    number = study.rng.uniform(-2, 2, ROW_COUNT)
    study.features += 0.8 * study.rng.normal(size=(ROW_COUNT // 2, 12))[families] + number[:, None]
    study.participants = study.participants.assign(
        zq=families, zr=number.round(2), zs=np.arange(ROW_COUNT) // 2
    )
    cohort = study.read_cohort(tmp_path)
    assert [get_role(cohort, name) for name in ("zq", "zr", "zs")] == ["family", "ignored", "ignored"]
    assert pd.Series(cohort.groups).groupby(families).nunique().max() == 1


def test_an_unlisted_family_column_is_found_although_most_rows_have_a_placeholder(tmp_path):
    study = Study()
    families = np.r_[np.arange(60) // 2 + 1, np.zeros(ROW_COUNT - 60, int)]
    study.features[:60] += 1.2 * study.rng.normal(size=(31, 12))[families[:60]]
    study.participants["zq"] = families
    cohort = study.read_cohort(tmp_path)
    assert (get_role(cohort, "zq"), len(set(cohort.groups))) == ("family", ROW_COUNT - 30)


def test_the_diagnosis_test_is_an_analysis_of_variance():
    rng = np.random.default_rng(0)
    levels = pd.Series(rng.choice([*"abcd"], 100))
    labels = rng.random(100) < np.where(levels == "a", 0.7, 0.4)
    expected = stats.f_oneway(*(labels[levels == level].astype(float) for level in "abcd")).pvalue
    assert DiagnosisTest(labels, pd.DataFrame(index=levels.index)).run(levels).p_value == pytest.approx(
        expected
    )


def test_the_feature_test_holds_its_level_for_columns_that_follow_the_known_confounds():
    rng = np.random.default_rng(0)
    confounds = make_confounds(150, rng)
    features = np.exp(make_confounded_features(confounds, rng) / 4)
    test = FeatureTest(features, np.zeros(150, bool), confounds)
    columns = [confounds["age"] / 10 + rng.normal(size=150) for _ in range(200)]
    assert np.mean([test.run(values).p_value < 0.05 for values in columns]) <= 0.07
    assert test.run(columns[0] + stats.zscore(features[:, 0]) * 3).p_value < 1e-6


@pytest.mark.slow
def test_the_command_shows_the_roles_and_names_the_omitted_confound(tmp_path, run):
    draw_confounded_study("text", name="<b>zq").write(tmp_path / "bids")
    options = ["group", "--features", "x.csv", "--models", "svm", "--confounds", "age"]
    assert "confound  <b>zq: Its name is not recognized. It is related" in run(*options, "--dry-run")[1]
    code, output = run(*options)
    assert code == 0, output
    assert "Verdict: confounded" in output
    directory = tmp_path / "out/group/main"
    roles = read_tsv(directory / "columns.tsv").set_index("column")["role"]
    assert roles[["<b>zq", "age", "roi0"]].tolist() == ["confound", "confound", "feature"]
    assert "<b>zq" in json.loads((directory / "verdict.json").read_text())["models"]["selected"]["reason"]
    page = (directory / "report.html").read_text()
    assert ("<td>&lt;b&gt;zq</td>" in page, "<b>zq" in page) == (True, False)
