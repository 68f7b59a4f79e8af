"""Runs this trainer beside its peers, on the same rows, precision, threads and rows per step."""

import argparse
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.train import cases
from benchmarks.train.trainers import TRAINERS
from benchmarks.train.trial import Trial
from tests import first_release
from workloads.trainer.schedule import common_prefix

Report = dict[str, Any]

ROOT = Path(__file__).parents[2]
ROUNDS = 3
FIRST_RELEASE = "tuneyard-0.1"
# NAME:N passes N rows through the model at a time. Without it, a whole step's.
DEFAULT_TRAINERS = {
    "cpu": "tuneyard tuneyard-0.1 llamafactory-aks:1 llamafactory:1 llamafactory:4 trl:1",
    "cuda": "tuneyard peft-aks:1 peft liger unsloth unsloth-packed",
}
# These peers pin other versions than ours, and get environments of their own.
ENVIRONMENTS = {"llamafactory": ["llamafactory==0.9.5"], "trl": ["trl==1.20.0", "peft==0.22.0"]}
OPTIONAL = {"liger": "liger_kernel", "unsloth": "unsloth"}
AT_HOME = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}


def main() -> None:
    """Runs each case on each trainer, and prints the tables."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = _parser(device).parse_args()
    if not options.viggo.is_file():
        sys.exit(f"error: {options.viggo} is not a file. Give ViGGO's train.jsonl, in Alpaca form.")
    if unknown := {trainer.partition(":")[0] for trainer in options.trainers} - {*TRAINERS, FIRST_RELEASE}:
        sys.exit(f"error: there is no trainer {min(unknown)}. Choose from {', '.join([*TRAINERS, FIRST_RELEASE])}.")
    if any(options.batch_size % int(trainer.partition(":")[2] or 1) for trainer in options.trainers):
        sys.exit(f"error: each trainer's rows per pass must divide the {options.batch_size} rows of a step.")
    trainers = [trainer for trainer in options.trainers if _is_installed(trainer)]
    model = options.cache / f"model-{device}"
    if not (model / "tokenizer.json").exists():
        cases.save_model(model, options.small_model, device)
    peak = cases.peak_flops(device)
    hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}: {peak / 1e9:,.0f} GFLOP/s")
    for case in options.cases:
        warm_steps = 3 if device == "cuda" else 1
        rows = cases.rows_of(case, options.viggo, model, options.batch_size * (warm_steps + ROUNDS * options.steps))
        trial = Trial(str(model), device, rows, options.batch_size, warm_steps, options.steps, work="")
        # On a CPU the trainers take turns, so that other load hits all alike. A GPU holds one at a time.
        groups = [[trainer] for trainer in trainers] if device == "cuda" else [trainers]
        results = {name: reports for group in groups for name, reports in _race(group, trial, options.cache).items()}
        if trainers[0] not in results:
            sys.exit(f"error: without {trainers[0]} there is nothing to compare with.")
        limit = peak * ROUNDS * options.steps * trial.batch_size / cases.least_flops(model, trial.steps[warm_steps:])
        tokens = statistics.mean(len(row["labels"]) for row in rows)
        shared = common_prefix(cases.examples(rows))
        print(f"\n{case}: {tokens:.0f} tokens a row, {shared} shared by all; limit {limit:.3g} rows/s\n")
        print(table(results, options.steps * trial.batch_size, limit))
        print(*(f"\n{name}: {note}" for name, reports in results.items() for note in reports[-1]["notes"]), flush=True)


def table(results: dict[str, list[Report]], rows_per_round: int, limit: float) -> str:
    """Returns a Markdown table, whose ratio is the median over rounds of the first trainer's speed over each one's.

    Args:
        results: Each trainer's reports.
        rows_per_round: The rows trained in each round.
        limit: The rows per second at the hardware's peak FLOP/s.
    """
    lines = [
        "| Trainer | Rows/s | Rows per CPU s | Ratio | Of the limit | Peak GiB (reserved) | First step, s | Loss |",
        "|---|---|---|---|---|---|---|---|",
    ]
    first = next(iter(results.values()), [])[1:]
    for name, (warm_up, *rounds) in results.items():
        speed, cpu_speed = (
            rows_per_round / statistics.median(r[k] for r in rounds) for k in ("seconds", "cpu_seconds")
        )
        ratio = statistics.median(
            theirs["seconds"] / ours["seconds"] for theirs, ours in zip(rounds, first, strict=True)
        )
        last = rounds[-1]
        lines.append(
            f"| {name} | {speed:.3g} | {cpu_speed:.3g} | {ratio:.2f} | {speed / limit:.0%} "
            f"| {last['peak'] / 2**30:.2f} ({last['reserved'] / 2**30:.2f}) | {warm_up['first_step']:.0f} "
            f"| {warm_up['loss']:.3f} to {last['loss']:.3f} |"
        )
    return "\n".join(lines)


def _parser(device: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.train", description=__doc__)
    add = parser.add_argument
    add("--viggo", type=Path, default=Path("../shared/data/viggo/train.jsonl"), help="ViGGO's rows in Alpaca form")
    add("--cases", nargs="+", choices=cases.CASES, default=cases.CASES)
    add("--trainers", nargs="+", default=DEFAULT_TRAINERS[device].split(), help="NAME or NAME:ROWS_PER_PASS")
    add("--batch-size", type=int, default=8, help="rows a step")
    add("--steps", type=int, default=8 if device == "cuda" else 1, help=f"steps in each of the {ROUNDS} rounds")
    add("--small-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a GPU uses only its tokenizer")
    add("--cache", type=Path, default=Path.home() / ".cache/tuneyard-peers", help="for the model, peers and logs")
    return parser


def _is_installed(trainer: str) -> bool:
    module = OPTIONAL.get(_family(trainer))
    if module and not importlib.util.find_spec(module):
        print(f"{trainer} is left out: {module} is not installed.")
        return False
    return True


def _family(trainer: str) -> str:
    return trainer.partition(":")[0].partition("-")[0]


def _python(trainer: str, cache: Path) -> str:
    if (family := _family(trainer)) not in ENVIRONMENTS:
        return sys.executable
    python, ready = cache / family / "bin/python", cache / family / "ready"
    if not ready.exists():
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", cache / family], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", same_torch, *ENVIRONMENTS[family]], check=True)
        ready.touch()
    return str(python)


def _race(trainers: list[str], trial: Trial, cache: Path) -> dict[str, list[Report]]:
    """Returns each trainer's reports: the warm-up's, then each round's. Only one trainer computes at a time."""
    processes: dict[str, subprocess.Popen[str]] = {}
    results: dict[str, list[Report]] = {trainer: [] for trainer in trainers}
    with tempfile.TemporaryDirectory() as work:
        try:
            for _ in range(1 + ROUNDS):
                for trainer in list(results):
                    log = cache / f"{trainer.replace(':', '-')}.log"
                    if trainer in processes:
                        print(file=processes[trainer].stdin, flush=True)
                    else:
                        processes[trainer] = _start(trainer, trial, Path(work, log.stem), _python(trainer, cache), log)
                    if line := next(processes[trainer].stdout or iter(()), None):
                        results[trainer].append(json.loads(line))
                        print(trainer, line, end="", file=sys.stderr)
                    else:
                        print(f"{trainer} failed: see {log}")
                        del results[trainer]
        finally:
            for process in processes.values():
                process.kill()
                process.wait()
    return results


def _start(trainer: str, trial: Trial, work: Path, python: str, log: Path) -> subprocess.Popen[str]:
    name, _, rows_per_pass = trainer.partition(":")
    work.mkdir()
    (work / "trial.json").write_text(json.dumps(asdict(trial) | {"work": str(work)}), encoding="utf-8")
    source, name = (first_release.unpack(work), "tuneyard") if name == FIRST_RELEASE else (ROOT, name)
    command = [python, "-um", "benchmarks.train.trainers", "trial.json", name, rows_per_pass or str(trial.batch_size)]
    paths = [str(source), *filter(None, [os.environ.get("PYTHONPATH")])]
    same = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": os.pathsep.join(paths)}
    with log.open("w") as errors:
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, cwd=work, env=os.environ | AT_HOME | same, stdin=pipe, stdout=pipe, stderr=errors, text=True
        )


if __name__ == "__main__":
    main()
