"""What rows cost: the time of `check` beside the first release's, and how long a job's worker waits for them.

python benchmarks/check.py [--rows 5000 200000] [--starts 3] [--model NAME]
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests import first_release

ROOT = Path(__file__).resolve().parents[1]
MOST_TIME_RATIO, MOST_WAIT_RATIO, MOST_MEGABYTES = 0.5, 1.1, 1000

COMMAND = (sys.executable, "-m", "workloads.llm_training")
JOB = ("--batch-size", "2", "--examples", "0", "--max-eval-samples", "2", "--checkpoint-seconds", "0")
WORDS = ("the", "a", "game", "player", "rating", "racing", "puzzle", "release", "year", "good", "poor", "console")


class Cost(NamedTuple):
    """What one `check` took."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak of its largest process."""


class Start(NamedTuple):
    """One attempt at a job, in seconds."""

    data: float
    until_trained: float
    """From the start of its process until it has taken a step."""
    has_tokenised: bool


def main() -> int:
    """Runs the benchmark. Returns 1 if `check` is too slow or too large, or a worker's wait grows with the rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[5_000, 200_000])
    parser.add_argument("--starts", type=int, default=3, help="How often each job starts. The median is reported.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {rows: write_rows(folder / f"{rows}.jsonl", rows) for rows in sorted(arguments.rows)}
        passed = [compare_checks(folder, files, arguments.model)]
        passed += [compare_starts(folder, files, arguments.model, arguments.starts)]
    return int(not all(passed))


def compare_checks(folder: Path, files: dict[int, Path], model: str) -> bool:
    """Prints the cost of `check` on `files`, now and at release 0.1, and returns whether it is within the limits."""
    old = first_release.unpack(folder)
    for tree in (old, ROOT):  # compiles the modules, and fetches the tokenizer
        check(tree, model, write_rows(folder / "few.jsonl", 20), 20)
    distinct = max(files) // 10
    cases = [("distinct", distinct, write_rows(folder / "distinct.jsonl", distinct, share_instruction=False))]
    cases += [("shared", rows, path) for rows, path in files.items()]
    print(f"{'check':9}{'instruction':>12}{'rows':>9}{'seconds':>9}{'CPU s':>8}{'peak MB':>9}")
    for kind, rows, path in cases:
        before, now = check(old, model, path, rows), check(ROOT, model, path, rows)
        for name, cost in ((first_release.COMMIT, before), ("now", now)):
            figures = f"{cost.seconds:9.1f}{cost.cpu_seconds:8.1f}{cost.megabytes:9.0f}"
            print(f"{name:9}{kind:>12}{rows:9,}{figures}", flush=True)
    print(f"At {rows:,} rows check takes {now.seconds / before.seconds:.2f} of release 0.1's time.\n")
    return now.seconds / before.seconds <= MOST_TIME_RATIO and now.megabytes <= MOST_MEGABYTES


def compare_starts(folder: Path, files: dict[int, Path], model: str, count: int) -> bool:
    """Starts a job on each of `files` `count` times, and resumes it. Returns whether the rows made no difference."""
    runs = {rows: submit(folder / "store", f"rows-{rows}", model, path) for rows, path in files.items()}
    starts: dict[int, list[Start]] = {rows: [] for rows in runs}
    for _ in range(count):
        for rows, run in runs.items():
            shutil.rmtree(run / "checkpoints", ignore_errors=True)
            starts[rows].append(attempt(run, resumes=False))
    print(f"{'job':9}{'rows':>9}{'data s':>9}{'until a step s':>16}{'tokenises':>11}")
    table = {}
    for rows, run in runs.items():
        data, until_trained, tokenised = zip(*starts[rows], strict=True)
        table["new", rows] = Start(statistics.median(data), statistics.median(until_trained), any(tokenised))
        table["resumed", rows] = attempt(run, resumes=True)
    for (name, rows), start in table.items():
        print(
            f"{name:9}{rows:9,}{start.data:9.2f}{start.until_trained:16.1f}{'yes' if start.has_tokenised else 'no':>11}"
        )
    few, many = (table["new", rows] for rows in runs)
    ratios = many.data / few.data, many.until_trained / few.until_trained
    print(f"With more rows, the wait for data is {ratios[0]:.2f} times as long, and that for a step {ratios[1]:.2f}.")
    return max(ratios) <= MOST_WAIT_RATIO and not any(start.has_tokenised for start in table.values())


def write_rows(path: Path, rows: int, share_instruction: bool = True) -> Path:
    """Writes `rows` rows to `path` and returns it. As in ViGGO, each has about 258 tokens and the same instruction."""
    chance = random.Random(0)

    def words(count: int) -> str:
        return " ".join(chance.choices(WORDS, k=count))

    instruction = words(160)
    with path.open("w") as file:
        for _ in range(rows):
            row = {
                "instruction": instruction if share_instruction else words(160),
                "input": words(chance.randint(15, 45)),
                "output": words(chance.randint(20, 50)),
            }
            print(json.dumps(row), file=file)
    return path


def check(tree: Path, model: str, data: Path, rows: int) -> Cost:
    """Runs the `check` of the source `tree` on `data`, which has `rows` rows, and returns the cost."""
    command = [*COMMAND, "check", "--target", "local", "--json", "--model", model, "--data", str(data)]
    started = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, cwd=tree, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(errors.read() + output)
    seconds, found = time.monotonic() - started, json.loads(output)
    assert found["train_rows"] + found["eval_rows"] == rows
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak / 1e6)


def submit(store: Path, name: str, model: str, data: Path) -> Path:
    """Submits a job and cancels it, so that its attempts can be timed here. Returns its folder in `store`."""
    place = ("--target", "local", "--store", str(store))
    job = ("--name", name, "--model", model, "--data", str(data), "--workers", "1", *JOB)
    for arguments in (["submit", "--detach", *place, *job], ["cancel", name, *place]):
        if (ran := subprocess.run([*COMMAND, *arguments], cwd=ROOT, capture_output=True, text=True)).returncode:
            raise SystemExit(ran.stderr + ran.stdout)
    return store / "runs" / name


def attempt(run: Path, *, resumes: bool) -> Start:
    """Runs the job in the folder `run` until it has a checkpoint, and times the lines of its log."""
    command, log = [sys.executable, "-m", "workloads.runtime", str(run / "job.json")], {}
    with tempfile.TemporaryDirectory() as scratch:
        started, environ = time.monotonic(), os.environ | {"TMPDIR": scratch}
        with subprocess.Popen(
            command, cwd=ROOT, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout or ():
                log[line] = time.monotonic() - started
                if line.startswith("checkpoint at step"):
                    process.kill()
                    break
            else:
                raise SystemExit("".join(log))

    def when(start: str) -> float:
        return next((seconds for line, seconds in log.items() if line.startswith(start)), 0)

    assert when("step ") and when("reading the data") and bool(when("Resuming")) == resumes, "".join(log)
    return Start(when("waiting for the weights") - when("reading the data"), when("step "), bool(when("tokenising")))


if __name__ == "__main__":
    sys.exit(main())
