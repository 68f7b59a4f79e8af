"""Verifies results and other trainers' adapters. Only the last step, in `deep`, imports torch."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from workloads.artifacts import documents, hub, integrity
from workloads.artifacts.documents import MANIFEST
from workloads.artifacts.integrity import require_no_faults
from workloads.artifacts.results import Manifest
from workloads.artifacts.verify import tensors, weights
from workloads.artifacts.verify.layers import Layers, layers_of, loaded_shapes
from workloads.errors import InputError
from workloads.storage.store import Store
from workloads.trainer.model_files import CONFIG
from workloads.trainer.tensor_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS


@dataclass(frozen=True)
class Verified:
    """What a verification checked. A failed one raises JobError, with `Reason.VERIFICATION_FAILED`."""

    adapter: str
    """The URL of the adapter or whole model."""
    files: int | None
    """How many files match the manifest. None for an adapter that has no manifest."""
    tensors: int
    reproduced_loss: float | None = None
    deep: bool = False
    full_weights: bool = False
    resized_vocabulary: tuple[int, int] | None = None
    """The base model's vocabulary size and the adapter's, if the base must be resized before the adapter loads."""

    @property
    def loader(self) -> str:
        """Returns the name of the library that loads this kind of result."""
        return "transformers" if self.full_weights else "PEFT"

    def __str__(self) -> str:
        done = [
            "there is no manifest to compare with" if self.files is None else f"{self.files} files match the manifest",
            f"{self.tensors} tensors are sound",
        ]
        if self.reproduced_loss is not None:
            done.append(f"plain {self.loader} reproduces the validation loss ({self.reproduced_loss:.4f})")
        elif self.deep:
            done.append(f"plain {self.loader} loads it, and it changes the model's output")
        summary = f"Verified {self.adapter}: {', '.join(done)}"
        if self.resized_vocabulary:
            base, own = self.resized_vocabulary
            summary += (
                f". It has {own:,} tokens and its base model has {base:,}, "
                f"so `merge` it, or call resize_token_embeddings({own}) before you load it"
            )
        return summary


class Base(NamedTuple):
    """An adapter's base model."""

    model: str
    revision: str | None
    layers: Layers


def verify_stored(
    store: Store, prefix: str, *, model: str | None = None, deep: bool = False, held_out_key: str | None = None
) -> Verified:
    """Verifies a result, or another trainer's adapter.

    Args:
        store: The store that holds it.
        prefix: Its folder's key. Empty if the store itself is that folder.
        model: A base model to check against, in place of the one that it names.
        deep: Whether to load and run it as well.
        held_out_key: The key of its run's validation tokens, on which `deep` reproduces the loss.

    Returns:
        What was checked.

    Raises:
        JobError: If verification fails.
        InputError: If the folder is empty, or the base model cannot be found.
    """
    manifest = Manifest.read(store, f"{prefix}/{MANIFEST}") if prefix else integrity.read_manifest(store)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if manifest is None:
            return _verify_foreign(store, prefix, folder, model, deep)
        verified = read_back(store, prefix, manifest, folder, model)
        if not model and _may_be_text_only(manifest):
            recorded = {"base_model_name_or_path": manifest.base.model, "revision": manifest.base.revision}
            config, found = _read(verified.adapter, folder)
            _check_against_checkpoint(verified.adapter, {**config, **recorded}, found, None, store.environ)
        if not deep:
            return verified
        from workloads.artifacts.verify import deep as last_step

        held_out = store.read(held_out_key) if held_out_key else None
        needs_base = held_out is None or not manifest.full_weights
        # The recorded commit belongs to the recorded model alone.
        name, revision = (model, None) if model else (manifest.base.model, manifest.base.revision)
        base = last_step.fetch(name, revision, store) if needs_base else folder
        if held_out is None:
            last_step.check_changes_output(verified.adapter, folder, base)
            return replace(verified, deep=True)
        return last_step.reproduce_loss(verified, manifest, folder, last_step.unpack(held_out).examples, base)


def read_back(store: Store, prefix: str, manifest: Manifest, folder: Path, model: str | None = None) -> Verified:
    """Downloads a result, and takes every step of verification that needs no torch.

    Args:
        store: The store that holds the result.
        prefix: Its folder's key.
        manifest: Its manifest, which need not be stored yet.
        folder: Where to download it.
        model: A base model to check against, in place of the layers in the manifest.

    Returns:
        What was checked.

    Raises:
        JobError: If verification fails.
    """
    url = store.url_of(prefix)
    unlisted = integrity.unlisted_files(store.list(prefix), manifest)
    require_no_faults(url, documents.download(store, prefix, manifest.files, folder) + unlisted)
    if manifest.full_weights:
        try:
            faults, count = weights.faults(folder, manifest.base.tensors)
        except tensors.UnreadableError as error:
            raise integrity.failure(url, [str(error)]) from error
        require_no_faults(url, faults)
        return Verified(url, len(manifest.files), count, full_weights=True)
    config, found = _read(url, folder)
    if model or not manifest.base.layers:
        layers = _check_against_checkpoint(url, config, found, model, store.environ).layers
    else:
        layers = manifest.base.layers
        require_no_faults(url, tensors.faults(config, found, layers))
    return Verified(
        url, len(manifest.files), len(found), resized_vocabulary=tensors.vocabulary_change(config, found, layers)
    )


def check_sizes(store: Store, prefix: str, manifest: Manifest) -> None:
    """Checks only the names and sizes of a result's files, for one that is too large to download again unasked.

    Args:
        store: The store that holds the result.
        prefix: Its folder's key.
        manifest: Its manifest.

    Raises:
        JobError: If a file is missing, unlisted, or of another size.
    """
    sizes = store.list(prefix)
    changed = [name for name, file in manifest.files.items() if sizes.get(name) != file.size]
    faults = [f"{name} is missing, or its size differs from the manifest's" for name in changed]
    require_no_faults(store.url_of(prefix), faults + integrity.unlisted_files(sizes, manifest))


def base_of_adapter(folder: Path, model: str | None = None) -> Base:
    """Checks another trainer's adapter against its base model's checkpoint, and returns that base.

    Args:
        folder: The adapter's folder.
        model: The base model. Default: the one that the adapter names.

    Raises:
        JobError: If the adapter fails verification.
        InputError: If the base model cannot be found.
    """
    return _check_against_checkpoint(str(folder), *_read(str(folder), folder), model, None)


def adapter_config(store: Store) -> tensors.Config:
    """Returns the config of the adapter in `store`, or nothing for a whole model. A damaged one is an InputError."""
    if (content := store.read(ADAPTER_CONFIG)) is None:
        return {}
    try:
        return tensors.parse_config(content)
    except tensors.UnreadableError as error:
        raise InputError(f"{store.url}: {error}") from None


def _may_be_text_only(manifest: Manifest) -> bool:
    """Release 0.1, which wrote no `serving`, loaded Qwen3.5 without its vision tower and recorded the layers so."""
    is_old_adapter = "serving" not in manifest.model_fields_set and not manifest.full_weights
    return is_old_adapter and "model.layers.0.linear_attn.in_proj_qkv" in manifest.base.layers


def _verify_foreign(store: Store, prefix: str, folder: Path, model: str | None, deep: bool) -> Verified:
    url, present = store.url_of(prefix), store.list(prefix)
    if not present:
        raise InputError(f"there is no adapter at {url}")
    for name in present.keys() & {ADAPTER_CONFIG, ADAPTER_WEIGHTS}:
        store.download(f"{prefix}/{name}", folder / name)
    config, found = _read(url, folder)
    base = _check_against_checkpoint(url, config, found, model, store.environ)
    if deep:
        from workloads.artifacts.verify.deep import check_changes_output, fetch

        check_changes_output(url, folder, fetch(base.model, base.revision, store))
    return Verified(
        url, None, len(found), deep=deep, resized_vocabulary=tensors.vocabulary_change(config, found, base.layers)
    )


def _read(url: str, folder: Path) -> tuple[tensors.Config, tensors.Tensors]:
    try:
        return tensors.read_config(folder), tensors.read_weights(folder)
    except tensors.UnreadableError as error:
        raise integrity.failure(url, [str(error)]) from error


def _check_against_checkpoint(
    url: str, config: tensors.Config, found: tensors.Tensors, model: str | None, environ: Mapping[str, str] | None
) -> Base:
    name, revision = (model, None) if model else (config.get("base_model_name_or_path"), config.get("revision"))
    if not name:
        raise InputError(f"{url} does not name its base model. Give it with --model.")
    if not (stored := hub.tensor_shapes(name, revision, environ)):
        raise InputError(f"{name} has no safetensors weights to compare with. Give a copy that has, with --model.")
    path = hub.fetch(name, revision, weights=False, environ=environ).folder / CONFIG
    try:
        model_config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). Copy or download it again.") from error
    shapes = loaded_shapes(stored, model_config, tensors.shapes_of(found))
    layers = layers_of(shapes, transposed=bool(config.get("fan_in_fan_out")))
    require_no_faults(url, tensors.faults(config, found, layers, shapes))
    return Base(name, revision, layers)
