"""Recognize contrast-enhanced scans.

Gadolinium brightens vessels and meninges, which changes the measured volumes. It is given mostly to patients,
so a classifier would learn it as the disease.
"""

import logging
import re
from pathlib import PurePath

from bids_cad.cohort.scans.metadata import SidecarReader, parse_entities
from bids_cad.errors import BadDataError

log = logging.getLogger(__name__)
# Values of ce-<label>, and of the sidecar fields, that say that no agent was given.
NO_AGENT = re.compile(r"(?i)|(no|pre|without).*|native|unenhanced|false|off|n/?a|-|0+(\.0*)?")
# Values of acq-<label> in datasets that do not use the ce entity.
ENHANCED_ACQUISITION = re.compile(r"(?i)(t1w?|mprage|spgr)?(post|with)?(gad|gado|gadolinium|gd|contrast|ce)")
AGENT_FIELDS = ("ContrastBolusIngredient", "ContrastBolusAgent")


def is_named_enhanced(filename: str) -> bool:
    """Return whether the ce entity of `filename`, or else its acq entity, names a contrast agent."""
    entities = parse_entities(filename)
    if "ce" in entities:
        return not NO_AGENT.fullmatch(entities["ce"])
    return bool(ENHANCED_ACQUISITION.fullmatch(entities.get("acq", "")))


def is_enhanced(image: PurePath, reader: SidecarReader) -> bool:
    """Return whether the name of `image`, or its sidecars in `reader`, say that an agent was given."""
    if is_named_enhanced(image.name):
        return True
    # The scan before an injection can carry the examination's agent in its header, so ce-none has precedence.
    if "ce" in parse_entities(image.name):
        return False
    try:
        metadata = reader.read_metadata(image)
    except BadDataError as error:
        # An invalid sidecar must not stop the other scans. The validator and the group level reject it.
        log.warning("%s Whether %s is contrast-enhanced is unknown.", error, image.name)
        return False
    return any(not NO_AGENT.fullmatch(metadata.get(field, "")) for field in AGENT_FIELDS)
