"""What the reports say and draw for each task. Its sections are in the templates under `tasks/`."""

from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_tsv
from bids_cad.design_matrix import is_age
from bids_cad.evaluation.names import SELECTED
from bids_cad.reports.pages import format_interval, format_measurement, format_number, format_percent
from bids_cad.thresholds import EQUAL_PRIORS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from bids_cad.reports.results import Results

MAX_LISTED_PAIRS = 6


class TaskView:
    """The wording and the figures for the analysis `results`.

    Matplotlib is imported only to draw: it takes a second, and a rerun of a finished analysis draws nothing.
    """

    # Who must be alike in the confounds.
    compared: ClassVar[str]
    target_noun: ClassVar[str] = "diagnosis"
    # What a site may have only.
    single_target: ClassVar[str] = "one class"
    # What a baseline does, in "Scan quality alone ...".
    achievement: ClassVar[str] = "tells the groups apart"
    # Where an effect is positive, after "less" or "more".
    effect_side: ClassVar[str]
    effect_name: ClassVar[str] = "Cohen\N{RIGHT SINGLE QUOTATION MARK}s d"
    effect_axis: ClassVar[str]
    # The unit of contributions.
    predictor_unit: ClassVar[str] = "log odds"
    # The headings of the further columns of the tables of scores and of subgroups, by column.
    score_columns: ClassVar[dict[str, str]]
    count_columns: ClassVar[dict[str, str]] = {"n": "Participants"}
    subgroup_columns: ClassVar[dict[str, str]]

    def __init__(self, results: Results) -> None:
        self.results = results

    @property
    def title(self) -> str:
        """The heading of the report."""
        raise NotImplementedError

    @property
    def counts(self) -> str:
        """How many participants of each group count in the scores."""
        groups = self.results.task.name_groups(self.results.included["label"])
        return " and ".join(
            f"{count} {name}" for name, count in groups.value_counts(sort=False)[::-1].items()
        )

    def describe_score(self, score: float) -> str:
        """Return a sentence on what the deconfounded `score` means."""
        raise NotImplementedError

    def describe_parts(self) -> dict[str, str]:
        """Return the task's own answers for the first screen, by question."""
        return {}

    def describe_participant(self, row: pd.Series) -> str:
        """Return a sentence on the one participant whose `row` of predictions.tsv that is."""
        raise NotImplementedError

    def compute_inflation(self, selected: pd.Series) -> float:
        """Return what the confounds add to the ordinary score in `selected`, a row of scores.tsv."""
        metric = self.results.metric
        return round(selected[metric.key], 2) - round(selected[metric.deconfounded_key], 2)

    def build_figures(self, files: AnalysisFiles) -> tuple[dict[str, Figure], dict[str, Any]]:
        """Return the task's figures by name, and further variables of the page. Tables go to `files`."""
        raise NotImplementedError

    def plot_confounds(self, confound_names: list[str]) -> Figure:
        """Plot each participant's output against each of `confound_names`."""
        raise NotImplementedError


class BinaryView(TaskView):
    """Cases against controls."""

    compared = "cases and controls"
    single_target = "cases or only controls"
    effect_side = "in cases"
    effect_axis = "Cohen's d, cases minus controls"
    score_columns: ClassVar = {"sensitivity": "Sensitivity", "specificity": "Specificity"}
    count_columns: ClassVar = {"cases": "Cases", "controls": "Controls"}
    subgroup_columns = score_columns

    @property
    def title(self) -> str:
        names = self.results.class_names
        target = self.results.config["target"]
        prefix = "" if names["case"].startswith(f"{target} = ") else f"{target}: "
        return f"{prefix}{names['case']} against {names['control']}"

    def describe_score(self, score: float) -> str:
        qualifier = " with similar confounds" if self.results.settings["confounds"] else ""
        return (
            f"Of a case and a control{qualifier}, the case gets the higher score {100 * score:.0f} times in "
            "100; chance is 50."
        )

    def describe_participant(self, row: pd.Series) -> str:
        from bids_cad.audit.classification import shift_prior

        prevalence = self.results.options.prevalence or EQUAL_PRIORS
        probability = format_number(float(shift_prior(row["probability"], EQUAL_PRIORS, prevalence)))
        return (
            f"The probability of being a case is {probability}, "
            f"at a prevalence of {format_percent(prevalence)}."
        )

    def build_figures(self, files: AnalysisFiles) -> tuple[dict[str, Figure], dict[str, Any]]:
        from bids_cad.reports import score_plots
        from bids_cad.reports.performance import assess_performance

        results = self.results
        labels = results.included["label"].to_numpy(bool)
        probabilities = results.get_probabilities(SELECTED)
        has_weights = results.has_output("weights") and results.scores["auc_deconfounded"].notna().any()
        weights = results.read_table("weights")["weight"].to_numpy() if has_weights else None
        figures = {"roc": score_plots.plot_roc(labels, probabilities, weights)}
        if performance := assess_performance(results):
            write_tsv(performance.metrics, files["metrics"])
            write_tsv(performance.decision_curve, files["decision_curve"])
            figures["calibration_curve"] = score_plots.plot_calibration(labels, probabilities)
            figures["decision_curve"] = score_plots.plot_decision_curve(
                performance.decision_curve, performance.prevalence
            )
        return figures, {"performance": performance}

    def plot_confounds(self, confound_names: list[str]) -> Figure:
        from bids_cad.reports.score_plots import plot_confounds

        participants = self.results.included
        scores = self.results.get_probabilities(SELECTED)
        axis_label = "Probability of being a case" if scores.min() >= 0 and scores.max() <= 1 else "Score"
        return plot_confounds(
            participants, scores, confound_names, ["Controls", "Cases"], participants["label"], axis_label
        )


class MulticlassView(TaskView):
    """Three classes or more."""

    compared = "participants of different classes"
    effect_side = "in the later classes"
    effect_axis = "Cohen's d, of the pair of classes that differs most"
    score_columns: ClassVar = {"bac": "Balanced accuracy"}
    subgroup_columns = score_columns

    @property
    def class_names(self) -> list[str]:
        """The name of each class, from --class-names or the sidecar, or else its values."""
        task = self.results.task
        return [
            self.results.name_class(task.get_label_name(index)) for index in range(len(task.stratum_names))
        ]

    @property
    def title(self) -> str:
        return f"{self.results.config['target']}: {', '.join(self.class_names)}"

    @property
    def counts(self) -> str:
        counts = self.results.included["label"].value_counts()
        return ", ".join(
            f"{counts.get(index, 0)} in class {name}" for index, name in enumerate(self.class_names)
        )

    @property
    def pairs(self) -> pd.DataFrame:
        """The rows of pairs.tsv for `selected`, with a `name`. A `verdict` names any failed check."""
        pairs = self.results.read_table("pairs").query(f"model == '{SELECTED}'")
        first, second = (pairs[column].map(self.results.name_class) for column in ("first", "second"))
        details = self.results.verdict["models"][SELECTED]["pairs"]
        failed_names = [
            ", ".join(
                name
                for check in pair["sensitivity_checks"]
                if not check["passed"]
                for name in check["columns"]
            )
            for pair in details
        ]
        verdicts = [
            verdict + (f", given {names}" if names else "")
            for verdict, names in zip(pairs["verdict"], failed_names, strict=True)
        ]
        return pairs.assign(name=second + " against " + first, verdict=verdicts)

    def describe_score(self, score: float) -> str:
        omitted_count = self.pairs["auc_deconfounded"].isna().sum()
        omission = f", without the {omitted_count} that overlap too little" if omitted_count else ""
        return f"That is the mean over the pairs of classes{omission}; chance is 0.5."

    def describe_parts(self) -> dict[str, str]:
        pairs = self.pairs.sort_values("p_value", kind="stable")
        sentences = []
        for _, row in pairs.head(MAX_LISTED_PAIRS).iterrows():
            auc = row["auc_deconfounded"]
            score = f"; AUC {format_number(auc)} ({format_interval(row, 'auc_deconfounded')})"
            sentences.append(f"{row['name']}: {row['verdict']}{score if pd.notna(auc) else ''}.")
        scope = "The others are in pairs.tsv. All" if len(pairs) > MAX_LISTED_PAIRS else "These"
        return {
            "Which classes differ?": f"{' '.join(sentences)} {scope} are corrected for {len(pairs)} pairs."
        }

    def get_probabilities(self, row: pd.Series) -> dict[str, float]:
        """Return each class's probability in `row` of predictions.tsv, by the class's name."""
        return dict(zip(self.class_names, row.filter(regex="^probability_"), strict=True))

    def describe_participant(self, row: pd.Series) -> str:
        listing = ", ".join(
            f"{name} {format_number(value)}" for name, value in self.get_probabilities(row).items()
        )
        return f"If the classes were equally common, their probabilities would be: {listing}."

    def build_figures(self, files: AnalysisFiles) -> tuple[dict[str, Figure], dict[str, Any]]:
        from bids_cad.reports import score_plots, task_plots

        figures = {
            "pairs": score_plots.plot_scores(self.pairs.set_index("name"), self.results.metric),
            "confusion": task_plots.plot_confusion(self.results.read_table("confusion"), self.class_names),
        }
        return figures, {}

    def plot_confounds(self, confound_names: list[str]) -> Figure:
        from bids_cad.reports.score_plots import plot_confounds

        participants = self.results.included
        scores = self.results.get_predictions(SELECTED).filter(regex="^probability_").to_numpy()[:, 0]
        names = self.class_names
        return plot_confounds(
            participants,
            scores,
            confound_names,
            names,
            participants["label"],
            f"Probability of {names[0][:20]}",
        )


class RegressionView(TaskView):
    """A continuous target."""

    compared = "participants with different values of the target"
    target_noun = "target"
    single_target = "one value of the target"
    achievement = "predicts the target"
    effect_side = "at higher values"
    effect_name = "Slope, in SDs"
    effect_axis = "Slope, in residual SDs for each SD of the target"
    predictor_unit = "contribution"
    score_columns: ClassVar = {"mae": "Mean absolute error"}
    subgroup_columns: ClassVar = score_columns | {"mean_error": "Mean error"}

    @property
    def title(self) -> str:
        return f"Predicting {self.results.config['target']}"

    @property
    def gap_name(self) -> str:
        """What the column `gap` is called."""
        return "brain-age gap" if is_age(self.results.config["target"]) else "gap"

    def describe_score(self, score: float) -> str:
        scores = self.results.scores
        return (
            f"So the brain explains {max(score, 0):.0%} of the variance that the confounds leave. The mean "
            f"absolute error is {format_measurement(scores['mae'][SELECTED])}, against "
            f"{format_measurement(scores['mae']['confounds-only'])} from the confounds alone."
        )

    def describe_participant(self, row: pd.Series) -> str:
        gap = f", with a {self.gap_name} of {format_measurement(row['gap'])}" if pd.notna(row["gap"]) else ""
        return (
            f"The predicted {self.results.config['target']} is {format_measurement(row['prediction'])}{gap}."
        )

    def compute_inflation(self, selected: pd.Series) -> float:
        attribution = self.results.verdict.get("attribution")
        return float("nan") if attribution is None else sum(attribution.values())

    def build_figures(self, files: AnalysisFiles) -> tuple[dict[str, Figure], dict[str, Any]]:
        from bids_cad.reports.task_plots import plot_against_target

        rows = self.results.get_predictions(SELECTED)
        target = self.results.config["target"]
        figures = {
            "predicted": plot_against_target(
                rows["label"], rows["prediction"], target, "Prediction", slope=1
            ),
            "gap": plot_against_target(
                rows["label"], rows["gap"], target, self.gap_name.capitalize(), slope=0
            ),
        }
        return figures, {}

    def plot_confounds(self, confound_names: list[str]) -> Figure:
        from bids_cad.reports.score_plots import plot_confounds

        participants = self.results.included
        task = self.results.task
        strata = pd.Series(task.stratify(participants["label"].to_numpy()))
        terms = self.results.get_predictions(SELECTED)["brain_term"].to_numpy()
        return plot_confounds(
            participants, terms, confound_names, list(task.stratum_names), strata, "The brain's term"
        )


TASK_VIEWS = {"binary": BinaryView, "multiclass": MulticlassView, "regression": RegressionView}
