"""Adds a job's `special_tokens` to a model's tokenizer. Imports no torch, so that `check` sees the same tokens."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer

from workloads.data import tokenizer
from workloads.data.encoder import embedding_rows_of
from workloads.data.example import EMBEDDING_ROWS_FILE, NEW_TOKENS_FILE
from workloads.data.tokenizer_files import TEKKEN, TOKENIZER_CONFIG, added_tokens_decoder
from workloads.errors import InputError

if TYPE_CHECKING:
    from workloads.config.job import Job


def with_new_tokens(job: "Job", model: Path, folder: Path, *, continues_adapter: bool = False) -> Path:
    """Returns a model's folder whose tokenizer has the job's `special_tokens`.

    Args:
        job: The job. If it has `start_from`, it may repeat tokens that were added before.
        model: The model's folder. It is returned as it is if no token is new.
        folder: A new folder, which takes the tokenizer and links to the model's other files.
        continues_adapter: Whether `start_from` is an adapter.

    Raises:
        InputError: The tokenizer already has one of the tokens, or the adapter in `start_from` cannot take new ones.
    """
    if not job.special_tokens:
        return model
    original = tokenizer.load(model).tokenizer
    added = {token.content for token in original.get_added_tokens_decoder().values()}
    tokens = [token for token in job.special_tokens if not (job.start_from and token in added)]
    if not tokens:
        return model
    if known := [token for token in tokens if original.token_to_id(token) is not None]:
        raise InputError(f"special_tokens: the tokenizer already has {_quoted(known)}. List only tokens that are new.")
    if continues_adapter and not job.traits.full_weights:
        raise InputError(
            f"special_tokens: the adapter in start_from keeps its own vocabulary, which lacks {_quoted(tokens)}. "
            "`merge` it, and start from the merged model."
        )
    extended = Tokenizer.from_str(original.to_str())
    # Like Qwen's <think>, they lack the tokenizer's "special" mark, for which a server would drop them from answers.
    extended.add_tokens([AddedToken(token, special=False, normalized=False) for token in tokens])
    pieces = _spellings(tokens, original, extended)
    config = json.loads((model / TOKENIZER_CONFIG).read_bytes()) if (model / TOKENIZER_CONFIG).exists() else {}
    config["added_tokens_decoder"] = added_tokens_decoder(json.loads(extended.to_str())["added_tokens"])
    files = {
        "tokenizer.json": extended.to_str(),
        TOKENIZER_CONFIG: json.dumps(config),
        NEW_TOKENS_FILE: json.dumps(pieces),
        EMBEDDING_ROWS_FILE: str(max(embedding_rows_of(model) or 0, max(pieces) + 1)),
    }
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
    for path in model.iterdir():
        if path.name not in (*files, TEKKEN):
            (folder / path.name).symlink_to(path.absolute())
    return folder


def mark_as_new(tokens: Collection[str], base: Path, folder: Path) -> None:
    """Lists a result's new tokens as `with_new_tokens` does, so that its base model starts them as training did.

    Args:
        tokens: The `special_tokens` of the result's job.
        base: The base model's folder.
        folder: That model with the result's tokenizer, from `with_tokenizer_of`.
    """
    if tokens and (pieces := _spellings(tokens, tokenizer.load(base).tokenizer, tokenizer.load(folder).tokenizer)):
        (folder / NEW_TOKENS_FILE).write_text(json.dumps(pieces), "utf-8")


def require_all_used(unused: Collection[str]) -> None:
    """Raises InputError if there are `unused` new tokens, which no training row has."""
    if unused:
        raise InputError(
            f"special_tokens: no training row has {_quoted(unused)}, so there is nothing to learn from. "
            "List each token as its own item, spelt exactly as in the rows, or leave it out."
        )


def _spellings(tokens: Collection[str], original: Tokenizer, extended: Tokenizer) -> dict[int, list[int]]:
    """Returns the id of each of `tokens` that `extended` alone has, with the ids that spell it in `original`."""
    added = {token.content: number for number, token in extended.get_added_tokens_decoder().items()}
    new = [token for token in tokens if token in added and original.token_to_id(token) is None]
    return {added[token]: original.encode(token, add_special_tokens=False).ids for token in new}


def _quoted(tokens: Collection[str]) -> str:
    shown = ", ".join(json.dumps(token, ensure_ascii=False) for token in list(tokens)[:5])
    return f"{shown} and {len(tokens) - 5:,} more" if len(tokens) > 5 else shown
