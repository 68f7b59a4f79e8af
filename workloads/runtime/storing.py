"""Stores a fine-tune's or a merge's result: upload, verification, fingerprint, and last the manifest."""

import contextlib
import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path

from workloads.artifacts import verify
from workloads.artifacts.fingerprint import FINGERPRINT
from workloads.artifacts.results import BaseModelRecord, Manifest, ResultFolder, TensorRecord
from workloads.artifacts.runs import HELD_OUT
from workloads.artifacts.verify import deep
from workloads.artifacts.verify.fingerprinting import Fingerprinting
from workloads.config.kinds import Spec
from workloads.runtime.attempt import Attempt
from workloads.runtime.reporter import Reporter
from workloads.trainer.contract import TensorSpec


def base_record(
    model: str, revision: str | None, layers: dict[str, tuple[int, int]], specs: Mapping[str, TensorSpec]
) -> BaseModelRecord:
    """Returns the manifest's record of the base `model` at a `revision`, with its linear layers and tensor specs."""
    tensors = {name: TensorRecord(**spec._asdict()) for name, spec in specs.items()}
    return BaseModelRecord(model=model, revision=revision, layers=layers, tensors=tensors)


def store_verified(
    attempt: Attempt[Spec],
    manifest: Manifest,
    folder: Path,
    held_out: deep.HeldOut,
    base: Path,
    fingerprinting: Fingerprinting,
    reporter: Reporter,
) -> verify.Verified:
    """Uploads the result in `folder`, verifies and fingerprints what the store then has, and then writes its manifest.

    Args:
        attempt: The job's present attempt.
        manifest: The result's manifest, without its files.
        folder: Where the result was saved.
        held_out: The rows on which its loss must be reproduced.
        base: The base model's folder.
        fingerprinting: Computes its fingerprint.
        reporter: Is told if that fails.

    Returns:
        What was checked.

    Raises:
        JobError: The stored result fails verification.
    """
    run = attempt.run
    result = ResultFolder(run.store, run.name, manifest.full_weights)
    attempt.confirm()
    manifest = manifest.model_copy(update={"files": result.upload(folder)})
    run.store.write(run.key(HELD_OUT), deep.pack(held_out))
    shutil.rmtree(folder)  # so that nothing but the store's copy can pass, and the disk need hold only one

    def share(model: object) -> None:
        with contextlib.suppress(Exception):  # `finish` tries again, and reports
            fingerprinting.use(model)

    with result.verifying():
        verified = verify.read_back(run.store, result.prefix, manifest, folder)
        verified = deep.reproduce_loss(verified, manifest, folder, held_out.examples, base, share)
    has_fingerprint = _write_fingerprint(fingerprinting, folder / FINGERPRINT, reporter)
    attempt.confirm()
    if has_fingerprint:
        manifest = result.add(manifest, folder / FINGERPRINT)
    result.seal(manifest)
    return dataclasses.replace(verified, files=len(manifest.files))


def _write_fingerprint(fingerprinting: Fingerprinting, path: Path, reporter: Reporter) -> bool:
    """Returns whether it could be computed. That can be done later, so no failure of it may cost a verified result."""
    try:
        path.write_bytes(fingerprinting.finish().encode())
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        reporter.note(f"The result has no fingerprint ({cause}). One is computed where it is first needed.")
        return False
    return True
