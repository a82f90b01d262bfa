"""Codecs of the normative model, and the copy of it that the individual reports read."""

from pathlib import Path

from bids_cad.normative.block import NormativeBlock
from bids_cad.normative.model import NormativeModel
from bids_cad.normative.shapes import Floor, PowerTransform, SinhArcsinh
from bids_cad.persistence.archive import read_content, write_archive
from bids_cad.persistence.codec import Codec
from bids_cad.persistence.harmonizers import HARMONIZER_CODECS

NORMS = "norms"
_MODEL = {"design": "design", "blocks": "blocks", "overdispersion": "overdispersion"}
_BLOCK = {
    "floor": "floor",
    "power": "power",
    "shape": "shape",
    "coefficients": "coefficients",
    "site_terms": "site_terms",
    "between_site_variances": "between_site_variances",
    "is_modelled": "is_modelled",
}
_POWER = {"powers": "powers", "units": "units", "means": "means", "sds": "sds"}
NORMATIVE_CODECS = (
    Codec("normative_model", NormativeModel, _MODEL),
    Codec("normative_block", NormativeBlock, _BLOCK),
    Codec("floor", Floor, {"values": "values", "shares": "shares"}),
    Codec("power_transform", PowerTransform, _POWER),
    Codec("sinh_arcsinh", SinhArcsinh, {"parameters": "parameters"}),
)


def write_norms(directory: Path, norms: NormativeModel) -> None:
    """Write `norms` to `directory`."""
    write_archive(directory, NORMS, {}, norms, (*NORMATIVE_CODECS, *HARMONIZER_CODECS))


def read_norms(directory: Path) -> NormativeModel:
    """Return the model that `write_norms` wrote to `directory`."""
    return read_content(directory, NORMS, (*NORMATIVE_CODECS, *HARMONIZER_CODECS))
