"""The methods text for publications, generated from the steps that ran, and its references."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bids_cad.derivatives.scan import ALGORITHM_VERSION, ScanFiles
from bids_cad.reports.pages import render_template
from bids_cad.reports.results import Results

if TYPE_CHECKING:
    from pybtex.database import Entry

    from bids_cad.reports.performance import Performance

# It separates paragraphs, since the templates' blank lines mean nothing.
PARAGRAPH_BREAK = "\N{PARAGRAPH SEPARATOR}"


@dataclass(frozen=True)
class Origins:
    """How a set of scans was processed. The field names are keys in settings.json."""

    scans: int
    """The number of processed scans."""
    engines: list[str]
    reused: dict[str, int]
    """For each kind of file, the number of scans for which it came from another pipeline."""
    algorithm: int = 2
    """The version of the processing. Analyses that do not store it used 1 or 2, whose methods read alike."""

    @classmethod
    def from_scans(cls, files: Iterable[ScanFiles]) -> Origins:
        """Summarize the fingerprints of the processed scans among `files`."""
        fingerprints = [fingerprint for scan in files if (fingerprint := scan.fingerprint)]
        reused_counts = {
            kind: sum(kind in fingerprint["reused"] for fingerprint in fingerprints)
            for kind in ("t1w", "mask", "GM")
        }
        engines = sorted({fingerprint["registration"] for fingerprint in fingerprints})
        versions = (fingerprint["algorithm"] for fingerprint in fingerprints)
        return cls(len(fingerprints), engines, reused_counts, max(versions, default=ALGORITHM_VERSION))


def render_participant_methods(origins: Origins) -> str:
    """Return the methods of the participant level as Markdown, or "" if no scan was processed."""
    return render_template("participant_methods.md", origins=origins) if origins.scans else ""


def render_group_methods(results: Results, performance: Performance | None = None) -> str:
    """Return the methods of the analysis `results` as Markdown paragraphs. `performance` is its own."""
    from bids_cad.univariate.effects import PERMUTATION_COUNT

    return render_template(
        "group_methods.md",
        results=results,
        performance=performance,
        config=results.config,
        confounds=results.settings["confounds"],
        outputs=results.settings["outputs"],
        algorithm_version=results.settings["algorithm"],
        repeats=results.verdict.get("repeats") if results.has_output("verdict") else None,
        family_sizes=results.family_sizes,
        missing_cell_count=results.missing_cell_count,
        permutation_count=PERMUTATION_COUNT,
        paragraph_break=PARAGRAPH_BREAK,
    )


def resolve_citations(paragraphs: list[str]) -> tuple[list[str], list[str]]:
    """Replace Pandoc's citation keys in `paragraphs` with authors and years.

    The supported forms are `[@key]`, `[after @key]` and `@key`. Keys that are not in the bibliography are
    left as they are.

    Returns:
        The non-empty paragraphs, each on one line, and the sorted references that they cite.
    """
    # The participant level imports this module, and resolves no citation.
    from pybtex.database import parse_string

    entries = parse_string(read_bibliography(), "bibtex").entries
    references = set()

    def format_citation(match: re.Match) -> str:
        entry = entries[match["bracketed_key"] or match["inline_key"]]
        references.add(_format_reference(entry))
        first_author, *coauthors = entry.persons["author"]
        name = " ".join(first_author.last_names)
        if len(coauthors) == 1 and str(coauthors[0]) != "others":
            name += f" and {' '.join(coauthors[0].last_names)}"
        elif coauthors:
            name += " et al."
        year = entry.fields["year"]
        return f"({match['prefix']}{name}, {year})" if match["bracketed_key"] else f"{name} ({year})"

    keys = "|".join(sorted(entries, key=len, reverse=True))
    pattern = re.compile(
        rf"\[(?P<prefix>(?:after )?)@(?P<bracketed_key>{keys})\]|(?<= )@(?P<inline_key>{keys})\b"
    )
    parts = (" ".join(part.split()) for text in paragraphs for part in text.split(PARAGRAPH_BREAK))
    resolved = [pattern.sub(format_citation, part) for part in parts if part]
    return resolved, sorted(references)


def _format_reference(entry: Entry) -> str:
    fields = entry.fields
    authors = ", ".join(map(str, entry.persons["author"])).replace(", others", " et al.")
    source = ", ".join(fields[name] for name in ("journal", "booktitle", "volume", "pages") if name in fields)
    return f"{authors} ({fields['year']}). {fields['title']}. {source.replace('--', '\N{EN DASH}')}."


def read_bibliography() -> str:
    """Return all references as BibTeX."""
    return render_template("references.bib")
