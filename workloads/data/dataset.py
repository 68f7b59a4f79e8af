"""From a job's data keys to what training takes. Files are read twice: to choose rows, then to tokenise them."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from workloads.data import sources, split
from workloads.data.encoder import Encoder
from workloads.data.example import Dataset
from workloads.data.faults import Faults, counted
from workloads.data.layout import Part
from workloads.data.reading import FIX_OR_SKIP, Data, Row, not_trained_on
from workloads.data.shelf import Shelf
from workloads.errors import InputError
from workloads.job.source import Source

__all__ = ["Lengths", "Survey", "prepare", "survey"]

_PAIR = (
    '"chosen" and "rejected" make a preference pair, and this method learns from one answer; '
    'keep the better one, as in --prompt "{prompt}" --response "{chosen}"'
)
_ADAPTED = {
    "system": "a system turn, so that of {} is put at the start of the user's",
    "tools": "tools, so the calls and results of {} are written as text, in <tool_call> and <tool_response>",
    "reasoning": "reasoning, so that of {} is written as text, in <think>",
}


@dataclass(frozen=True)
class Lengths:
    """In tokens, over the training and the held-out examples."""

    shortest: int
    median: int
    p95: int
    longest: int
    limit: int


@dataclass(frozen=True)
class Survey:
    digest: str
    counts: dict[str, int]
    lengths: Lengths
    tokens: int
    """In one epoch."""
    trained_tokens: int
    trained_from: str
    held_out_from: str | None
    """None for a split of the training rows."""
    duplicates: int
    """Training rows that repeat an earlier one."""
    overlap: int
    """Held-out rows that are also training rows."""
    shared_prompts: int
    """Held-out rows whose prompt is a training row's."""
    example: list[tuple[str, bool]]
    """The first training row, in stretches of text that are trained or not."""
    warnings: list[str]


def prepare(source: Source, model: Path, folder: Path, environ: Mapping[str, str] | None = None) -> Dataset:
    """`model` holds a config and a tokenizer. The result reads from `folder`, which must outlive it."""
    folder.mkdir(parents=True, exist_ok=True)
    train, held_out = Shelf(folder.resolve() / "train.tokens"), Shelf(folder.resolve() / "held-out.tokens")
    found = _fill(train, held_out, source, model, folder, environ)
    return Dataset(train, held_out, found.digest, found.counts)


def survey(source: Source, model: Path, folder: Path, environ: Mapping[str, str] | None = None) -> Survey:
    """All that `prepare` does, but it keeps only figures. `folder` takes any downloads."""
    return _fill(Shelf(None), Shelf(None), source, model, folder, environ)


@dataclass
class _Side:
    """The training or the held-out rows."""

    data: Data
    parts: list[Part]
    hashes: split.Hashes = field(init=False)
    chosen: split.Mask = field(init=False)

    def rows(self, faults: Faults, unused: set[str]) -> Iterator[Row]:
        for row in self.data.rows(self.parts, faults, unused):
            if row.conversation.chosen:
                faults.add(row.place, _PAIR)
            else:
                yield row

    def chosen_rows(self) -> Iterator[Row]:
        needed = np.flatnonzero(self.chosen)[-1] + 1
        return itertools.compress(itertools.islice(self.rows(Faults(), set()), needed), self.chosen)


def _fill(
    train_shelf: Shelf, held_shelf: Shelf, source: Source, model: Path, folder: Path, environ: Mapping[str, str] | None
) -> Survey:
    bad, unused = Faults(), set[str]()
    train, held = _choose(source, folder, environ, bad, unused)
    encoder, example, rows = Encoder(model, source, bad), None, []
    for side, shelf in ((train, train_shelf), (held, held_shelf)):
        for batch in encoder.batches(side.chosen_rows()):
            shelf.extend(batch)
            example = example or next(iter(batch), None)
        rows.append(encoder.counts.pop("kept", 0))
    _refuse_faults(encoder, source, nothing_left=not all(rows))
    assert example

    lengths = np.sort(np.concatenate([train_shelf.lengths, held_shelf.lengths]))
    percentiles = (int(lengths[(len(lengths) - 1) * percent // 100]) for percent in (0, 50, 95, 100))
    lost = {"skipped_bad_rows": len(bad), "skipped_long_rows": len(encoder.long), "cut_rows": encoder.counts["cut"]}
    trained_rows = train.hashes.rows[train.chosen]
    return Survey(
        digest=hashlib.sha256(train_shelf.digest + held_shelf.digest).hexdigest(),
        counts={"train_rows": rows[0], "eval_rows": rows[1]} | {kind: count for kind, count in lost.items() if count},
        lengths=Lengths(*percentiles, limit=encoder.limit),  # type: ignore[misc]
        tokens=int(train_shelf.lengths.sum()),
        trained_tokens=train_shelf.labels,
        trained_from=_name(train),
        held_out_from=None if held.parts is train.parts else _name(held),
        duplicates=len(trained_rows) - len(np.unique(trained_rows)),
        overlap=int(np.isin(held.hashes.rows[held.chosen], trained_rows).sum()),
        shared_prompts=int(np.isin(held.hashes.prompts[held.chosen], train.hashes.prompts[train.chosen]).sum()),
        example=encoder.pieces(example),
        warnings=list(_warnings(encoder, unused)),
    )


def _choose(
    source: Source, folder: Path, environ: Mapping[str, str] | None, bad: Faults, unused: set[str]
) -> tuple[_Side, _Side]:
    def fetched(location: str, purpose: str) -> Data:
        return Data.at(sources.fetch(location, folder / purpose, environ, source), source, sources.shown(location))

    data = fetched(source.data or sources.SAMPLE, "data")
    train, held = _Side(data, data.training), _Side(data, data.layout.held_out)
    if source.eval_data:
        other = fetched(source.eval_data, "eval-data")
        held = _Side(other, other.layout.held_out or ([] if source.eval_dataset else other.layout.train))
    if source.eval_dataset and not held.parts:
        raise InputError(
            f'--eval-dataset: {held.data.name} has no data set "{source.eval_dataset}". A file goes in --eval-data.'
        )
    sides = [train, held] if held.parts else [train]
    for side in sides:
        side.hashes = split.hashes_of(side.rows(bad, unused), source.seed)
        side.chosen = np.ones(len(side.hashes.rows), bool)
    if empty := [_name(side) for side in sides if not side.chosen.any()]:
        raise bad.error(f"No row of {empty[0]} can be used.") if bad else InputError(f"{empty[0]} has no rows")

    if not held.parts:
        size = split.held_out_size(len(train.chosen), source.max_samples, source.max_eval_samples)
        held.parts, held.hashes, held.chosen = train.parts, train.hashes, split.hold_out(train.hashes, size)
        train.chosen = ~held.chosen
        if not held.chosen.any():
            problem = (
                f"{_name(train)} has only one distinct row, so none can be held out. Add rows, or pass --eval-data."
            )
            raise bad.error(problem) if bad else InputError(problem)
    train.chosen = split.at_most(source.max_samples, train.chosen, train.hashes)
    held.chosen = split.at_most(source.max_eval_samples, held.chosen, held.hashes)
    return train, held


def _name(side: _Side) -> str:
    if not side.data.is_folder:
        return side.data.name
    others = f" and {counted(len(side.parts) - 1, 'more file')}" if side.parts[1:] else ""
    return f"{side.data.name}/{side.parts[0].file}{others}"


def _refuse_faults(encoder: Encoder, source: Source, nothing_left: bool) -> None:
    lines = []
    if encoder.bad and (nothing_left or not source.skip_bad_rows):
        lines += [*encoder.bad.lines(), "Fix them." if nothing_left else FIX_OR_SKIP]
    if encoder.long and (nothing_left or source.long_rows == "refuse"):
        fits = encoder.longest <= (encoder.context or encoder.longest)
        fix = f"Pass --max-length {encoder.longest}" if fits else f"The model takes {encoder.context:,}. Shorten them"
        others = (
            ": without them no training or no held-out row is left"
            if nothing_left
            else ", or pass --long-rows skip or cut"
        )
        lines += [*encoder.long.lines("long"), f"{fix}{others}."]
    if lines:
        raise InputError("\n".join(lines))


def _warnings(encoder: Encoder, unused: set[str]) -> Iterator[str]:
    for faults, kind in ((encoder.bad, "skipped bad"), (encoder.long, "skipped long")):
        if faults:
            yield "\n".join(faults.lines(kind))
    if cut := encoder.counts["cut"]:
        yield f"{counted(cut, 'row')} cut to {encoder.limit:,} tokens. A cut answer does not teach the model to stop."
    if unused:
        yield not_trained_on(unused)
    if not encoder.chat.has_template:
        yield 'The model has no chat template, so turns are written as "User:" and "Assistant:" lines.'
    for kind, instead in _ADAPTED.items():
        if count := encoder.counts[kind]:
            done = instead.format(counted(count, "row"))
            yield f"The model's chat template has no place for {done}. Prompt the tuned model in the same way."
    if several := encoder.counts["several"]:
        yield (
            f"The model's chat template rewrites earlier turns, so in {counted(several, 'row')} each answer "
            "is trained as an example of its own."
        )
    if control := encoder.counts["control"]:
        yield f"The model's control tokens are spelt out in {counted(control, 'row')}, and will be read as such."
