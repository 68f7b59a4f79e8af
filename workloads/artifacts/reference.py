"""Finds the result that a job starts from, evaluates or merges, and the settings that it passes on. No torch."""

import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workloads.artifacts import aliases, held_out, hub, integrity, verify
from workloads.artifacts.results import Manifest, ResultFolder, result_names
from workloads.artifacts.verify import deep
from workloads.config.job import Inference, Job
from workloads.config.source import Source
from workloads.data.split import keys_that_move_the_split
from workloads.errors import InputError, did_you_mean
from workloads.storage.store import Store, open_store
from workloads.trainer.model_files import TOKENIZER_FILES
from workloads.trainer.tensor_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS

log = logging.getLogger(__name__)

# An adapter and its tokenizer. Another trainer's folder may also hold gigabytes of checkpoints.
_ADAPTER_FILE = re.compile(f"{re.escape(ADAPTER_CONFIG)}|{re.escape(ADAPTER_WEIGHTS)}|{TOKENIZER_FILES.pattern}")
# The settings that a job inherits from its result: always, and if it also scores answers.
_INHERITED = {
    "method",
    "quantize",
    "sharding",
    "prompt",
    "system",
    "chat_template_kwargs",
    "max_length",
    "max_new_tokens",
}
_TO_MEASURE = {"response", "scorers", "forgetting_data", "dpo_beta"}


@dataclass(frozen=True)
class ResultReference:
    """A finished result, or another trainer's adapter."""

    store: Store
    """The result's own folder."""
    manifest: Manifest | None
    """None for another trainer's adapter."""

    @classmethod
    def find(cls, store: Store, reference: str) -> Self:
        """Finds a result.

        Args:
            store: The store in which names are looked up.
            reference: A job's name, an alias, a folder or a URL.

        Returns:
            The result's folder, with its manifest if it has one.

        Raises:
            InputError: If there is no such result.
            DamagedError: If its manifest is damaged.
        """
        names = set() if "/" in reference else result_names(store)
        if reference in names:
            url = ResultFolder.find(store, reference).url
        elif aliases.is_alias(reference):
            url = aliases.resolve(store, reference).url
        elif Path(reference).is_file():
            raise InputError(f"{reference} is a file. Give a result's name or folder; rows go in --data.")
        elif "/" in reference or Path(reference).is_dir():
            url = reference
        else:
            hint = did_you_mean(reference, [*names, *aliases.references(store)])
            hint = hint or ". `list` shows the jobs, and only one that has ended has a result."
            raise InputError(f'there is no result "{reference}" in {store.url}{hint}')
        own = open_store(url, store.environ)
        found = cls(own, integrity.read_manifest(own))
        if found.manifest is None and reference in names and store.read(f"runs/{reference}/job.json"):
            raise InputError(f"{reference} has no verified result. `status {reference}` says why.")
        if found.manifest is None and reference in names and not own.list(limit=1):  # SeaweedFS lists an emptied folder
            raise InputError(f'there is no result "{reference}" in {store.url}. `list` shows the jobs.')
        if found.manifest is None and not {ADAPTER_CONFIG, ADAPTER_WEIGHTS} <= own.list().keys():
            if own.on_disk and not Path(own.url).is_dir():
                raise InputError(
                    f"there is no result or folder {reference}. `list` shows the jobs. From the hub, download an "
                    f"adapter first, or fine-tune a model: submit --model {reference}"
                )
            raise InputError(
                f"{own.url} is neither a result nor a PEFT adapter in safetensors. "
                f"If it is a model, fine-tune it first: submit --model {reference}"
            )
        return found

    @property
    def url(self) -> str:
        """Returns where the result is stored."""
        return self.store.url

    @property
    def full_weights(self) -> bool:
        """Returns whether the result is a whole model, and not an adapter."""
        return bool(self.manifest and self.manifest.full_weights)

    def base(self) -> dict[str, Any]:
        """Returns the `model` and `revision` of the result's base model, or raises InputError if it names none."""
        if self.manifest:
            return {"model": self.manifest.base.model, "revision": self.manifest.base.revision}
        config = self._config()
        if not config.get("base_model_name_or_path"):
            raise InputError(
                f"{self.url} does not name its base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        return {"model": config["base_model_name_or_path"], "revision": config.get("revision")}

    def base_under(self, chosen: Collection[str]) -> dict[str, Any]:
        """Returns the base model's `model` and `revision`, less those that the user set (the `chosen` keys).

        A model that the user chose does not inherit the revision.
        """
        return {} if "model" in chosen else {key: value for key, value in self.base().items() if key not in chosen}

    def fetch(self, folder: Path) -> Path:
        """Returns the result's folder on this disk, checked against its manifest.

        Args:
            folder: Where to download an adapter. A whole model stays in place, or goes to the model cache.

        Raises:
            JobError: If the files do not match the manifest.
        """
        if self.full_weights:
            return hub.fetch(self.url, None, weights=True, environ=self.store.environ).folder
        if self.manifest:
            verify.read_back(self.store, "", self.manifest, folder)
        else:
            for name in filter(_ADAPTER_FILE.fullmatch, self.store.list()):
                self.store.download(name, folder / name)
        return folder

    def is_in(self, store: Store) -> bool:
        """Returns whether a job stored this result in `store`, so that its run may be there too."""
        return bool(self.manifest and ResultFolder(store, self.manifest.name, self.full_weights).url == self.url)

    def held_out(self, store: Store) -> deep.HeldOut | None:
        """Returns the validation tokens that the result's run kept, or None if that run is not in `store`."""
        if not (self.manifest and self.is_in(store)):
            return None
        return held_out.read(ResultFolder(store, self.manifest.name, self.full_weights))

    def continued_by(self, job: Job) -> Job:
        """Returns `job` with this result's model and template arguments, and an adapter's rank, alpha and dropout.

        Raises:
            InputError: If the result is an adapter of another kind than LoRA, or one that the method cannot train.
        """
        keys: dict[str, Any] = {"model": self.url, "revision": None}
        if not self.full_weights:
            config, keys = self._config(), self.base()
            if config.get("peft_type") != "LORA":
                raise InputError(f"start_from: {self.url} is no LoRA adapter. Merge it, and give that as --model.")
            if config.get("trainable_token_indices") and not (job.traits.can_add_tokens or job.traits.full_weights):
                raise InputError(
                    f"start_from: {self.url} has new tokens, whose rows {job.method} cannot train. "
                    "`merge` it, and start from the merged model."
                )
            own = {"lora_rank": config.get("r", 8), "lora_alpha": round(config.get("lora_alpha", 8))}
            own |= {"lora_dropout": config.get("lora_dropout", 0)}
            for key, value in own.items():
                if key in job.model_fields_set and getattr(job, key) not in (value, None):
                    log.warning("%s has no effect: the adapter in start_from keeps its own, %s", key, value)
            keys |= own
        if self.manifest and "chat_template_kwargs" not in job.model_fields_set and not job.chat_template_kwargs:
            keys["chat_template_kwargs"] = self.manifest.settings.get("chat_template_kwargs", {})
        if (keys["model"], self.url) != (job.model, job.start_from):
            log.info("Starting from %s, so the model is %s", self.url, keys["model"])
        return job.model_copy(update=keys | {"start_from": self.url})

    def asked_by(self, job: Job, chosen: Collection[str], *, measures: bool) -> Inference:
        """Returns an inference job with the settings that it inherits from this result.

        Args:
            job: The job as the user gave it.
            chosen: The keys that the user set, which are not inherited.
            measures: Whether the job also scores answers, and so inherits the scorers and the expected answers.

        Raises:
            InputError: If the user gave no rows, and the result records none.
        """
        wanted = _INHERITED | (_TO_MEASURE if measures else set())
        if "data" not in chosen:
            own = {"data", "encoding", "seed", "split_format"} if "dataset" in chosen else Source.model_fields.keys()
            wanted |= own
        trained = self._training_settings()
        if not trained and "data" not in chosen:
            raise InputError(f"{self.url} does not record its rows. Give some with --data.")
        if "prompt" in chosen and not job.prompt:  # turns both templates off
            wanted -= {"response"}
        defaults = {key: field.get_default(call_default_factory=True) for key, field in Job.model_fields.items()}
        settings = {key: trained.get(key, defaults[key]) for key in wanted - set(chosen)}
        settings = job.model_dump() | settings | self.base_under(chosen)
        if settings["quantize"] == "4bit":  # any result can be asked in 4 bits, though not every one is trained so
            settings |= {"sharding": "none"} | ({"method": "lora"} if self.full_weights else {})
        return Inference.thaw(settings)

    def split_moved_by(self, job: Job) -> list[str]:
        """Returns the keys of `job` that would make it hold out rows on which this result was trained."""
        if not (self.manifest and self.manifest.data):
            return []
        trained, held_out = Job.thaw(self._training_settings()), self.manifest.data.counts["eval_rows"]
        moved = keys_that_move_the_split(trained, job)
        wants_more = job.max_eval_samples != trained.max_eval_samples and (job.max_eval_samples or 0) > held_out
        return [*moved, "max_eval_samples"] if wants_more else moved

    def _training_settings(self) -> dict[str, Any]:
        """Returns the settings of the job that trained this result, or nothing if another trainer did."""
        if not (self.manifest and self.manifest.data):
            return {}
        return {"split_format": 1} | self.manifest.settings  # a manifest from before that key has the first format

    def _config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.store.read(ADAPTER_CONFIG) or b""))
        except (ValueError, TypeError):
            raise InputError(f"{self.store.url_of(ADAPTER_CONFIG)} is missing or damaged") from None
