"""Cohorts whose diagnoses are in a table of clinical visits."""

import pandas as pd
import pytest
from factories import read_cohort_with_options, write_bids_dataset

from bids_cad.derivatives.writing import write_text
from bids_cad.errors import BidsCadError
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.dataset import generate_participants, write_tables

OPTIONS = [
    "--phenotype",
    "visits.csv",
    "--id-column",
    "PTID",
    "--visit-column",
    "when",
    "--target",
    "cdr",
    "--control",
    "0",
    "--case",
    "0.5",
]
# The dataset also has ten participants who are scanned on the day of their only visit.
SCAN_DAYS = {"a": [400], "b": [400], "c": [10, 750], "d": [400], "e": [400]}
# The participant, day, CDR and age of each visit.
VISITS = [
    ("a", 0, "0", 70),
    ("a", 365, "0.50", 71),
    ("a", 730, "1", 72),
    ("b", 0, "0.5", 70),
    ("c", 0, "0.0", 70),
    ("c", 730, ".5", 72),
    ("d", 390, "", 71.1),
    ("d", 500, "0", 71.4),
    ("e", 400, "2", 71.1),
]


def write_study(root, format_day=str, write_scan_time=None):
    """Write a dataset whose visit days are formatted by `format_day`.

    The scans' days are in their session labels, unless `write_scan_time` writes them to a table.
    """
    scan_days = SCAN_DAYS | {f"p{index}": [0] for index in range(10)}
    format_label = "d{:04}".format if write_scan_time is None else "v{}".format
    sessions = [
        (f"sub-{subject}", f"ses-{format_label(day)}", day)
        for subject, days in scan_days.items()
        for day in days
    ]
    write_bids_dataset(root, [f"{participant_id}_{session_id}" for participant_id, session_id, _ in sessions])
    participant_lines = [f"sub-{subject}\tF\t0\n" for subject in scan_days]
    write_text("participant_id\tsex\tcdr\n" + "".join(participant_lines), root / "participants.tsv")
    if write_scan_time:
        for participant_id, session_id, day in sessions:
            write_scan_time(root / participant_id, session_id, day)
    visits = [*VISITS, *((f"p{index}", 0, index % 2 / 2, 60 + index) for index in range(10))]
    visit_lines = [f"{subject},{format_day(day)},{cdr},{age}\n" for subject, day, cdr, age in visits]
    write_text("PTID,when,cdr,age\n" + "".join(visit_lines), root / "visits.csv")
    return root


def make_date_formatter(date_format):
    return lambda day: (pd.Timestamp("2001-01-20") + pd.Timedelta(days=day)).strftime(date_format)


def make_sessions_writer(column, format_day):
    def write_scan_time(subject_directory, session, day):
        path = subject_directory / f"{subject_directory.name}_sessions.tsv"
        write_text(
            (path.read_text() if path.exists() else f"session_id\t{column}\n")
            + f"{session}\t{format_day(day)}\n",
            path,
        )

    return write_scan_time


def write_scans_table(subject_directory, session, day):
    row = (
        f"anat/{subject_directory.name}_{session}_T1w.nii.gz\t{make_date_formatter('%Y-%m-%dT09:30:00')(day)}"
    )
    write_text(
        f"filename\tacq_time\n{row}\n",
        subject_directory / session / f"{subject_directory.name}_{session}_scans.tsv",
    )


@pytest.mark.parametrize(
    ("format_day", "write_scan_time"),
    [
        (str, None),
        (str, make_sessions_writer("When", float)),
        (
            make_date_formatter("%Y-%m-%d"),
            make_sessions_writer("acq_time", make_date_formatter("%Y-%m-%dT10:00:00Z")),
        ),
        (make_date_formatter("%m/%d/%Y"), make_sessions_writer("when", make_date_formatter("%Y%m%d"))),
        (make_date_formatter("%d.%m.%Y"), write_scans_table),
        (make_date_formatter("%d %b %Y"), write_scans_table),
    ],
    ids=range(6),
)
def test_a_scan_takes_the_label_of_its_nearest_visit_and_its_own_age(tmp_path, format_day, write_scan_time):
    table = read_cohort_with_options(
        write_study(tmp_path, format_day, write_scan_time), *OPTIONS
    ).table.set_index("participant_id")
    assert table.loc[["sub-a", "sub-c", "sub-d"], ["label", "age"]].to_numpy().tolist() == [
        [1, 71.1],
        [0, 70.03],
        [0, 71.13],
    ]
    assert table["reason"].dropna().to_dict() == {
        "sub-b": "No visit within 180 days of the scan.",
        "sub-e": "Neither case nor control: cdr is 2.",
    }


def test_the_gap_and_the_policy_can_be_changed(tmp_path):
    cohort = read_cohort_with_options(
        write_study(tmp_path), *OPTIONS, "--max-gap-days", "400", "--session-policy", "first-case"
    )
    assert cohort.table.loc[1:2, ["session_id", "label"]].to_numpy().tolist() == [
        ["ses-d0400", 1],
        ["ses-d0750", 1],
    ]


@pytest.mark.parametrize(
    ("format_day", "message"),
    [
        (make_date_formatter("%Y-%m-%d"), "no dates to join"),
        (lambda day: f"01/02/{2001 + day}", "no dates to join"),
        (lambda day: day and "soon", "'soon' for sub-a"),
        (lambda day: 0, "sub-a has visits on one day that disagree"),
    ],
)
def test_visits_that_cannot_be_joined_are_refused(tmp_path, format_day, message):
    with pytest.raises(BidsCadError, match=message):
        read_cohort_with_options(write_study(tmp_path, format_day), *OPTIONS, "--max-gap-days", "999")


def test_an_ambiguous_date_is_refused(tmp_path):
    with pytest.raises(BidsCadError, match="day or the month"):
        read_cohort_with_options(
            write_study(tmp_path, lambda day: f"01/02/{2001 + day}", write_scans_table), *OPTIONS
        )


@pytest.mark.slow
def test_the_cohort_of_messina_et_al_takes_one_command(tmp_path):
    config = SimulationConfig(participants=200, visits=4, prevalence=0.15, site_prevalence=0.1)
    scans, visits = generate_participants(config)
    write_tables(
        write_bids_dataset(tmp_path, [f"{scan.participant_id}_{scan.session_id}" for scan in scans]),
        scans,
        visits,
        config,
    )
    options = "--phenotype sourcedata/visits.tsv --visit-column days --target cdr --control 0 --case 0.5"
    options += " --session-policy first-case --where MagneticFieldStrength==3 --match age sex"
    included = read_cohort_with_options(tmp_path, *options.split()).included

    truth = pd.DataFrame(scans).assign(session_id=[scan.session_id for scan in scans])
    joined = included.merge(
        truth, on=["participant_id", "session_id"], suffixes=("", "_true"), validate="1:1"
    )
    assert joined["participant_id"].is_unique
    assert (joined["label"] == (joined["severity"] > 0)).all()
    assert (joined["age"] == joined["age_true"]).all()
    assert set(joined["site"]) == {"site2", "site3"}
    # Some cases are converters, and some participants moved to 3 T with a change of scanner.
    first_scans = (
        truth.drop_duplicates("participant_id").set_index("participant_id").loc[joined["participant_id"]]
    )
    assert (first_scans["severity"].to_numpy() < joined["severity"]).sum() >= 10
    assert (first_scans["site"] == 0).any()
    assert pd.crosstab(joined["sex"], joined["label"]).diff(axis=1)[1].tolist() == [0, 0]
    assert abs(joined.groupby("label")["age"].mean().diff()[1]) < 1
