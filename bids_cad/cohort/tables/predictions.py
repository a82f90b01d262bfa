"""Read --predictions: the scores of one model or of several, in long or wide format."""

import logging
import re
import unicodedata
from pathlib import Path

import pandas as pd

from bids_cad.cohort.columns.vocabulary import Kind, classify_name
from bids_cad.cohort.tables.participants import Key, ParticipantIndex, ParticipantTable, format_participant_id
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import looks_numeric, mask_missing_cells, to_numbers
from bids_cad.errors import BadDataError
from bids_cad.evaluation.names import CONFOUNDS_ONLY, EXTERNAL, QUALITY_ONLY, SELECTED

log = logging.getLogger(__name__)
Scores = dict[Key, dict[str, float]]
"""Each participant's and session's score by each model. The first model is the primary one."""
MAX_MODEL_COUNT = 30
PROBABILITY_NAME = re.compile(r"(?i)^prob(?:a|ability)?[\W_]+(.+)|(.+?)[\W_]+prob(?:a|ability)?$")
# The keys of columns that accompany scores, and are none.
OTHER_COLUMN_KEY = re.compile(r"label|fold|split|repeat|seed|class|target|truth|y|y_?true|weight|threshold")


def read_predictions(path: Path, id_column: str | None, known_keys: list[Key]) -> Scores:
    """Return the out-of-sample scores in the table `path`, with NaN for a missing score.

    The IDs in `id_column` are matched to `known_keys`. A lone model is named `external`, and so is the
    `selected` of a predictions.tsv of bids-cad, which comes first. That file's baselines are skipped.
    """
    table = ParticipantTable.read(path, id_column, ParticipantIndex(known_keys))
    rows = pd.concat(
        pd.DataFrame({"key": table.keys, "model": model, "score": _parse_scores(table, cells)}, cells.index)
        for model, cells in _find_score_columns(table)
    )
    rows = rows[~rows["model"].isin([CONFOUNDS_ONLY, QUALITY_ONLY])].drop_duplicates()
    if (is_duplicate := rows.duplicated(["key", "model"])).any():
        line, key = next(iter(rows["key"][is_duplicate].items()))
        raise BadDataError(
            f"{path}, line {line}: {format_participant_id(key[0])} has two scores. Give one row per "
            "participant or session_id, and tell several models apart by a column `model`."
        )
    if {SELECTED, EXTERNAL} <= set(rows["model"]):
        rows = rows[rows["model"] != EXTERNAL]
    models = sorted(rows["model"].unique(), key=lambda name: name != SELECTED)
    if not 1 <= len(models) <= MAX_MODEL_COUNT:
        raise BadDataError(
            f"{path} must have the scores of 1 to {MAX_MODEL_COUNT} models; got {len(models)}."
        )
    counts = rows.groupby("model")["score"].count()
    if counts.min() < counts.max() / 2:
        raise BadDataError(
            f"{path}: the model {counts.idxmin()!r} has {counts.min()} scores, and {counts.idxmax()!r} has "
            f"{counts.max()}. Only participants with every score are used, so complete or remove it."
        )
    names = {model: EXTERNAL if model == SELECTED or len(models) == 1 else model for model in models}
    if len(models) > 1:
        log.info("%s has the models %s. The verdict is for the first.", path.name, ", ".join(models))
    scores = {key: dict.fromkeys(names.values(), float("nan")) for key in rows["key"]}
    for key, model, score in rows.itertuples(index=False):
        scores[key][names[model]] = score
    return scores


def _find_score_columns(table: ParticipantTable) -> list[tuple[str | pd.Series, pd.Series]]:
    """Return each column of scores in `table`, after its model's name or the column of its rows' models."""
    cells = table.find_column("probability", "score")
    models = table.find_column("model")
    if cells is not None and models is not None:
        names = mask_missing_cells(models)
        if names.hasnans and names.notna().any():
            raise BadDataError(f"{table.path}, line {names.isna().idxmax()}: the column `model` is empty.")
        names = names.fillna(EXTERNAL)
        keys = names.map(lambda name: unicodedata.normalize("NFKC", name).casefold().rstrip("."))
        return [(names.groupby(keys).transform("first"), cells)]
    if cells is not None and get_column_key(str(cells.name)) == "probability":
        return [(EXTERNAL, cells)]
    columns = {str(name): mask_missing_cells(values) for name, values in table.cells.iloc[:, 1:].items()}
    if named_columns := _find_probability_columns(table, columns):
        return list(named_columns.items())
    # Neither a name nor a range of values tells a model's score from a clinical score or a measurement.
    candidates = [name for name, values in columns.items() if _could_hold_scores(name, values)]
    if cells is not None and set(candidates) <= {cells.name}:
        return [(EXTERNAL, cells)]
    cause = (
        f"Any of {', '.join(candidates)} could be a clinical score or a measurement, and not a model's score."
        if candidates
        else f"It has: {', '.join(table.cells)}."
    )
    raise BadDataError(
        f"{table.path} needs a column `probability`, or `probability_NAME` for each of several models. "
        f"{cause} Rename the models' columns, with the primary model first."
    )


def _find_probability_columns(table: ParticipantTable, columns: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """Return those of `columns` that `PROBABILITY_NAME` matches, by the name of their model."""
    named_columns: dict[str, pd.Series] = {}
    for name, cells in columns.items():
        if not (match := PROBABILITY_NAME.match(name)):
            continue
        model = match[1] or match[2]
        # Questionnaires abbreviate "problems" so too, as in attention_prob.
        is_abbreviated = "probability" not in name.casefold()
        if is_abbreviated and any(score < 0 or score > 1 for score in _parse_scores(table, cells)):
            raise BadDataError(
                f"{table.path}: {name} has values outside 0 to 1, so it could be a clinical score. "
                f"Name it `probability_{model}` if it is a model's score, and otherwise remove it."
            )
        if model in named_columns:
            raise BadDataError(
                f"{table.path}: both {named_columns[model].name} and {name} name the model {model!r}. "
                "Rename or remove one."
            )
        named_columns[model] = cells
    if len(named_columns) == 2 and _are_complementary(table, *named_columns.values()):
        raise BadDataError(
            f"{table.path}: {' and '.join(named_columns)} sum to 1, as the probabilities of two classes do. "
            "Name the cases' column `probability`."
        )
    return named_columns


def _could_hold_scores(name: str, cells: pd.Series) -> bool:
    return (
        classify_name(name) in (Kind.UNKNOWN, Kind.SCORE, Kind.MEASURE, Kind.ANATOMY)
        and not OTHER_COLUMN_KEY.fullmatch(get_column_key(name))
        and cells.nunique() > 2
        and looks_numeric(cells)
    )


def _are_complementary(table: ParticipantTable, first: pd.Series, second: pd.Series) -> bool:
    totals = pd.Series(_parse_scores(table, first)) + _parse_scores(table, second)
    return bool((totals.dropna() - 1).abs().lt(0.011).all())


def _parse_scores(table: ParticipantTable, cells: pd.Series) -> list[float]:
    participant_ids = [format_participant_id(subject) for subject, _ in table.keys]
    return to_numbers(mask_missing_cells(cells).set_axis(participant_ids)).tolist()
