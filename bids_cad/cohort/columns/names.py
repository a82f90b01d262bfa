"""The usual names of the columns that are not features, as `get_column_key` spells them."""

from bids_cad.cohort.columns.vocabulary import Kind, classify_name

ETIV = "eTIV"
# The measures in qc.json that do not depend on the brain, and their names in columns.tsv and in the options.
ACQUISITION_COLUMNS = {name: f"measured_{name}" for name in ("noise", "sharpness", "motion")}
HEAD_SIZE_NAMES = ("etiv", "estimatedtotalintracranialvol", "intracranialvol", "icv", "tiv")
SEX_NAMES = ("sex", "gender")
SITE_NAMES = ("site", "site_id", "centre", "center")
TARGET_NAMES = ("group", "diagnosis", "dx")


def is_sex(name: str) -> bool:
    """Return whether the column `name` holds the sex."""
    return classify_name(name) is Kind.SEX
