"""A base model with a result's own tokenizer and chat template in place of the base's. Imports no torch."""

import json
from pathlib import Path

from workloads.artifacts import stored_models, verify
from workloads.artifacts.serving import TEMPLATE_FILE
from workloads.data.encoder import embedding_rows_of
from workloads.data.example import EMBEDDING_ROWS_FILE
from workloads.errors import InputError
from workloads.storage.store import Store
from workloads.trainer.model_files import TOKENIZER_CONFIG, TOKENIZER_FILES
from workloads.trainer.tensor_names import rows_for_trained_tokens, vocabulary_size

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", ".model", ".tiktoken")


def with_tokenizer_of(result: Store, base: Path, folder: Path) -> Path:
    """Returns a model's folder that has the config and weights in `base`, and the tokenizer files of `result`.

    A result that has only some of those files, such as a chat template alone, gets the others from `base`.

    Args:
        result: The folder of an adapter or a whole model.
        base: The base model's folder. It is returned as it is if the result has no tokenizer files.
        folder: A new folder, which takes the result's files and links to the base's.

    Raises:
        InputError: A tokenizer_config.json is damaged.
    """
    own = [name for name in result.list() if TOKENIZER_FILES.fullmatch(name)]
    if not own:
        return base
    for name in own:
        result.download(name, folder / name)
    has_vocabulary = any(name.endswith(_VOCABULARIES) for name in own)
    has_template = TEMPLATE_FILE in own or bool(_configured_template(folder, result.url_of(TOKENIZER_CONFIG)))

    def is_replaced(name: str) -> bool:
        if "chat_template" in name:
            return has_template
        return has_vocabulary and name != TOKENIZER_CONFIG and bool(TOKENIZER_FILES.fullmatch(name))

    for path in base.iterdir():
        if not (is_replaced(path.name) or (folder / path.name).exists()):
            (folder / path.name).symlink_to(path.absolute())
    if not (has_template or (folder / TEMPLATE_FILE).exists()) and TOKENIZER_CONFIG in own:
        config = json.loads((folder / TOKENIZER_CONFIG).read_bytes())
        config["chat_template"] = _configured_template(base, str(base / TOKENIZER_CONFIG))
        (folder / TOKENIZER_CONFIG).write_text(json.dumps(config), "utf-8")
    rows = vocabulary_size(stored_models.tensor_shapes(result))
    if not rows and (needed := rows_for_trained_tokens(verify.adapter_config(result))):
        rows = max(needed, embedding_rows_of(base) or 0)
    if rows:
        (folder / EMBEDDING_ROWS_FILE).write_text(str(rows))
    return folder


def _configured_template(folder: Path, shown_as: str) -> object:
    """The chat template in a folder's tokenizer_config.json, where older releases of transformers keep it."""
    try:
        return json.loads((folder / TOKENIZER_CONFIG).read_bytes()).get("chat_template")
    except FileNotFoundError:
        return None
    except (ValueError, AttributeError):
        raise InputError(f"{shown_as} is damaged. Copy it there again.") from None
