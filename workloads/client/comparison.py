"""Runs side by side: the settings that differ, the scores and the curves."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from workloads.artifacts import curves, held_out
from workloads.artifacts.curves import Step
from workloads.artifacts.documents import DamagedError, NewerFormatError
from workloads.artifacts.folders import RUNS
from workloads.artifacts.results import Figures, Manifest, ResultFolder
from workloads.artifacts.runs import RunFolder
from workloads.artifacts.verify.deep import HeldOut
from workloads.client.run import Run
from workloads.client.status import Status
from workloads.config.job import DATA_KEYS, INTERNAL_KEYS
from workloads.config.kinds import KINDS, TrainSpec
from workloads.config.recipe import Recipe
from workloads.errors import InputError, JobError
from workloads.evaluation import report
from workloads.evaluation.formatting import format_score
from workloads.evaluation.report import pages
from workloads.evaluation.report.chart import Curve, chart, points_of
from workloads.storage.store import Store

MOST_RUNS = 16
MISSING = "-"
_NOT_COMPARED = {"name", "configmap_name", "env", "version", *INTERNAL_KEYS}
_ONLY_IN_TRAINING = {"alias", *Recipe.model_fields} - {"model", "revision", "precision", "quantize"}
_UPLOAD = re.compile(rf".*/{RUNS}/[^/]+/(?:{'|'.join(DATA_KEYS)})/[0-9a-f]{{16}}(?:/(.+))?")


@dataclass(frozen=True)
class ComparedRun:
    """One run of a comparison."""

    status: Status
    settings: dict[str, Any]
    steps: list[Step]
    """The figures of each training step so far."""
    figures: Figures | None
    """Those of its result, if it has one."""
    validation_rows: int | None
    """Runs with the same number were measured on the same tokens. None if the run has not stored its own."""
    data_digest: str | None
    """The SHA-256 of all its training and validation tokens, once it has a result."""


@dataclass(frozen=True)
class Comparison:
    """Two or more runs side by side. Get one from `Client.compare`."""

    runs: list[ComparedRun]

    @property
    def names(self) -> list[str]:
        """The runs' names, in the order that was asked for."""
        return [run.status.name for run in self.runs]

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Each key that differs, with its value by run."""
        keys = dict.fromkeys(key for run in self.runs for key in run.settings)
        table = {key: {run.status.name: run.settings.get(key) for run in self.runs} for key in sorted(keys)}
        first = self.names[0]
        return {key: row for key, row in table.items() if any(value != row[first] for value in row.values())}

    @property
    def scores(self) -> dict[str, dict[str, float | None]]:
        """Each validation metric, with its value after training by run. A run that lacks it has None."""
        names = dict.fromkeys(name for run in self.runs for name in run.status.metrics)
        return {
            name: {run.status.name: run.status.metrics.get(name, {}).get("after") for run in self.runs}
            for name in names
        }

    @property
    def same_rows(self) -> bool | None:
        """Whether all runs were measured on the same validation rows. None if that is not known."""
        groups = {run.validation_rows for run in self.runs}
        if len(groups - {None}) > 1:
            return False
        return None if None in groups else True

    @property
    def warnings(self) -> list[str]:
        """What makes the scores hard to compare."""
        groups: dict[int | None, list[str]] = {}
        for run in self.runs:
            groups.setdefault(run.validation_rows, []).append(run.status.name)
        unknown, found = groups.pop(None, []), []
        if len(groups) > 1:
            found.append(
                f"These runs were measured on different rows, or with different tokens: "
                f"{' against '.join(map(', '.join, groups.values()))}. Their scores do not compare. "
                "Run `evaluate` on each, with the same --data, which none of them was trained on."
            )
        if unknown:
            found.append(f"No validation rows are stored for {', '.join(unknown)}, so they may not be the same rows.")
        return found

    def score_table(self) -> dict[str, list[str]]:
        """Returns the runs' states and scores as text, by the label of each line."""
        table = {
            "state": [str(run.status.state) for run in self.runs],
            "steps": list(map(_steps_text, self.runs)),
            "kept step": [_count_text(run.status.best_step) for run in self.runs],
        }
        for name in self.scores:
            table[f"validation {name}"] = [_change_text(run.status.metrics.get(name)) for run in self.runs]
        unfinished = [[] if run.figures else points_of(run.steps, "eval_loss") for run in self.runs]
        table["validation loss so far"] = [f"{points[-1][1]:.4f}" if points else MISSING for points in unfinished]
        return {label: cells for label, cells in table.items() if set(cells) != {MISSING}}

    def settings_table(self) -> dict[str, list[str]]:
        """Returns the settings that differ as text, by key."""
        table = {
            key: [MISSING if value is None else pages.setting_text(value) for value in row.values()]
            for key, row in self.settings.items()
        }
        if len({run.data_digest for run in self.runs} - {None}) > 1:  # a file may have changed under one name
            table["(digest of the tokens)"] = [(run.data_digest or MISSING)[:12] for run in self.runs]
        return table

    def to_json(self) -> dict[str, Any]:
        """Returns the document that `compare --json` prints."""
        shown = ("name", "state", "reason", "metrics", "best_step", "validation_curve")
        return {
            "runs": [
                {key: getattr(run.status, key) for key in shown}
                | {"steps": _last_step(run), "validation_rows": run.validation_rows, "data_sha256": run.data_digest}
                for run in self.runs
            ],
            "settings": self.settings,
            "scores": self.scores,
            "same_rows": self.same_rows,
            "warnings": self.warnings,
        }

    def save_page(self, path: Path | str) -> Path:
        """Writes one HTML page with the tables and the overlaid curves, and returns its absolute path.

        Raises:
            InputError: If `path` cannot be written.
        """
        page = pages.render(
            "comparison.html",
            title=" · ".join(self.names),
            names=self.names,
            warnings=self.warnings,
            scores=self.score_table(),
            settings=self.settings_table(),
            charts=list(filter(None, (chart(title, drawn) for title, drawn in self._curves()))),
        )
        path = Path(path).expanduser().absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(page)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Give another --output.") from error
        return path

    def _curves(self) -> Iterator[tuple[str, list[Curve]]]:
        for key, words in pages.MEASURES.items():
            validation = [report.validation_curve(run.status.name, run.steps, run.figures, key) for run in self.runs]
            yield f"Validation {words}", validation
            yield f"Training {words}", [Curve(run.status.name, points_of(run.steps, key)) for run in self.runs]


def compare(runs: Sequence[Run], store: Store) -> Comparison:
    """Returns the comparison of `runs`, whose files are in `store`. A run that is there twice counts once.

    Raises:
        InputError: If there are fewer than two different runs.
    """
    distinct = {run.name: run for run in runs}
    if len(distinct) < 2:
        raise InputError(f"all of these names stand for {runs[0].name}. Give at least two different jobs.")
    compared, row_sets = [], list[tuple[Manifest, HeldOut | None]]()
    for name, run in distinct.items():
        folder, result, manifest = RunFolder(store, name), None, None
        with contextlib.suppress(DamagedError, NewerFormatError):  # its status says so
            result = ResultFolder.find(store, name)
            manifest = result.manifest()
        compared.append(
            ComparedRun(
                status=run.status(),
                settings=_settings(folder, manifest),
                steps=curves.steps_in(folder.metrics.read()),
                figures=manifest.results if manifest else None,
                validation_rows=_row_set_number(result, manifest, row_sets) if result and manifest else None,
                data_digest=manifest.data.sha256 if manifest and manifest.data else None,
            )
        )
    return Comparison(compared)


def _row_set_number(
    result: ResultFolder, manifest: Manifest, seen: list[tuple[Manifest, HeldOut | None]]
) -> int | None:
    """Returns the number of the result's validation rows among those `seen`, to which new rows are added."""
    rows = None
    with contextlib.suppress(JobError):
        rows = held_out.read(result)
    for number, (other, other_rows) in enumerate(seen, 1):
        if held_out.are_same(manifest, other, (rows, other_rows)):
            return number
    if rows is None:
        return None
    seen.append((manifest, rows))
    return len(seen)


def _settings(folder: RunFolder, manifest: Manifest | None) -> dict[str, Any]:
    """Returns a run's settings, with the defaults of keys that its release lacked. A search has its winner's."""
    frozen = None
    with contextlib.suppress(DamagedError, NewerFormatError):
        frozen = folder.frozen_job()
    stored = manifest.settings if manifest else frozen.settings if frozen else {}
    with contextlib.suppress(KeyError, ValidationError):
        spec = KINDS[frozen.kind].spec if frozen else TrainSpec
        stored = stored and spec.thaw(stored, frozen.inputs if frozen else {}).job.model_dump(mode="json")
    settings = {key: value for key, value in stored.items() if key not in _NOT_COMPARED}
    if frozen and not manifest and (result := frozen.inputs.get("result")):  # it trained nothing
        settings = {key: settings[key] for key in settings.keys() - _ONLY_IN_TRAINING}
        settings["result"] = result.rpartition("/")[2]
    for key in DATA_KEYS:  # each submission has a copy of its own
        if upload := _UPLOAD.fullmatch(str(settings.get(key))):
            settings[key] = f"{upload[1] or 'a folder'} (uploaded)"
    return settings


def _last_step(run: ComparedRun) -> int | None:
    return run.figures.steps if run.figures else int(run.steps[-1]["step"]) if run.steps else None


def _steps_text(run: ComparedRun) -> str:
    planned = None if run.figures or not run.steps else run.steps[-1].get("steps")
    return _count_text(_last_step(run)) + (f" of {planned:,}" if planned else "")


def _count_text(count: int | None) -> str:
    return MISSING if count is None else f"{count:,}"


def _change_text(metric: dict[str, float | None] | None) -> str:
    if metric is None:
        return MISSING
    return f"{format_score(metric['after'])} (from {format_score(metric['before'])})"
