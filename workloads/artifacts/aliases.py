"""Aliases: names that point at a result, and the record of who moved them.

Readers need only an alias's pointer, a text file with the result's URL. Whoever moves it first creates the next
numbered file in its log. Only one writer can create that file, which makes each move a compare-and-swap on any store.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from pydantic import AwareDatetime, Field

from workloads.artifacts.documents import DamagedError, Document, last_number, now
from workloads.artifacts.folders import ADAPTERS, ALIASES, MODELS
from workloads.artifacts.results import ResultFolder
from workloads.artifacts.runs import Promotion
from workloads.config.placement import LATEST
from workloads.config.publishing import ALIAS_SIGN, alias_name
from workloads.errors import InputError, Reason, did_you_mean
from workloads.storage.store import Store

ROLLBACK_DEPTH = 20


class Move(Document):
    """One move of an alias. Results are given by their URLs."""

    result: str
    by: str
    at: AwareDatetime = Field(default_factory=now)
    why: str
    previous: list[str] = []
    """Where each further rollback leads, nearest first."""
    is_written: bool = False
    """Whether the pointer has been written. From then on the pointer counts, since a person may edit it."""


@dataclass(frozen=True)
class AliasTarget:
    """What an alias points at, and how it came to. `by`, `at` and `why` are empty if only its pointer was written."""

    alias: str
    name: str
    """The result's name."""
    url: str
    full_weights: bool
    by: str = ""
    at: datetime | None = None
    why: str = ""
    previous: tuple[str, ...] = ()
    """The URLs of the results that rollbacks lead to, nearest first."""


class Verdict(NamedTuple):
    """Whether an alias should move to a result, and why."""

    moves: bool
    why: str


@dataclass(frozen=True)
class Alias:
    """One alias in a store. There are two called latest: one for adapters, and with `full_weights` one for models."""

    store: Store
    name: str
    full_weights: bool = False

    @classmethod
    def named(cls, store: Store, text: str, *, full_weights: bool = False) -> "Alias":
        """Returns the alias in `store` that a user's `text` names, which need not exist.

        `full_weights` chooses between the two that are called latest. Raises InputError for an invalid name.
        """
        try:
            name = alias_name(text)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        return cls(store, name, full_weights and name == LATEST)

    def __str__(self) -> str:
        return "latest.txt" if self.name == LATEST else ALIAS_SIGN + self.name

    @property
    def flag(self) -> str:
        """What `promote` and `rollback` need in order to mean this alias, with a space before it."""
        return flag_for(self.name)

    def url(self) -> str:
        """Returns the URL in the pointer, or an empty string if there is none."""
        return (self.store.read(self._pointer) or b"").decode("utf-8-sig", errors="replace").strip().rstrip("/")

    def result(self) -> ResultFolder | None:
        """Returns the result that readers of the pointer get, if there is one."""
        url = self.url()
        return self.result_at(url) if url else None

    def result_at(self, url: str) -> ResultFolder:
        """Returns the result in this store that `url` stands for. The store may have moved since that was written."""
        folder, _, name = url.rpartition("/")
        return ResultFolder(self.store, name, self.full_weights if self.name == LATEST else folder.endswith(MODELS))

    def target(self) -> AliasTarget | None:
        """Returns where the alias points, with its last move, or None if it points nowhere."""
        return self._read()[1]

    def offer(self, result: ResultFolder, by: str, judge: Callable[[ResultFolder | None], Verdict]) -> Promotion:
        """Moves the alias to `result` if `judge` agrees.

        Args:
            result: A finished result.
            by: The user on whose behalf it moves.
            judge: Is given the alias's present result. It is asked again if another writer moves the alias first.

        Returns:
            What was decided.
        """
        while True:
            moves, target = self._read()
            present = self.result_at(target.url) if target else None
            if target and present == result:
                self._write_pointer(result.url, moves, target, by)
                return Promotion(alias=self.name, promoted=True, text=f"{self} points at {result.name}")
            verdict = judge(present)
            if not verdict.moves:
                stays = f"{self} stays with {present.name}" if present else f"{self} has not moved"
                overrule = f"To overrule that: promote {result.name}{self.flag}"
                return Promotion(alias=self.name, promoted=False, text=f"{stays}: {verdict.why}. {overrule}")
            previous = [target.url, *target.previous][:ROLLBACK_DEPTH] if target else []
            if self._swap(moves, Move(result=result.url, by=by, why=verdict.why, previous=previous)):
                text = f"{self} now points at {result.name}"
                if present:
                    text += f", in place of {present.name}: {verdict.why}. To go back: {self._undo(present)}"
                return Promotion(alias=self.name, promoted=True, text=text)

    def start(self, move: Move) -> None:
        """Makes `move`, with the past that it records, if the alias points nowhere."""
        if not self.url():
            self._swap(self._last_move()[0], move)

    def roll_back(self, by: str, check: Callable[[ResultFolder], object]) -> ResultFolder:
        """Moves the alias to the result that it had before its present one, and returns that result.

        Args:
            by: The user on whose behalf it moves.
            check: Is given that result first, and raises an error if it must not be used.

        Raises:
            InputError: If there is nothing to go back to, or another writer has just moved the alias.
        """
        moves, target = self._read()
        if target is None:
            raise self.missing()
        if not target.previous:
            fix = f"Choose one with: promote NAME{self.flag}"
            raise InputError(f"no result is recorded for {self} before {target.name}. {fix}", Reason.NOT_FOUND)
        result = self.result_at(target.previous[0])
        if not result.has_files():
            fix = f"Choose another with: promote NAME{self.flag}"
            raise InputError(f"{self} would go back to {result.name}, which has been removed. {fix}", Reason.NOT_FOUND)
        check(result)
        move = Move(result=result.url, by=by, why=f"rolled back from {target.name}", previous=[*target.previous[1:]])
        if not self._swap(moves, move):
            raise InputError(f"{self} was moved just now, so it was not rolled back. `aliases` shows where it points.")
        return result

    def forget(self, name: str) -> None:
        """Takes the result `name` out of those that rollbacks lead to. The alias stays where it is."""
        while True:
            moves, target = self._read()
            kept = [url for url in target.previous if self.result_at(url).name != name] if target else []
            if target is None or len(kept) == len(target.previous):
                return
            url = self.url()  # as it is written, since a volume has another URL here than in pods
            url = url if self.result_at(url).name == target.name else target.url
            if self._swap(moves, Move(result=url, by=target.by, at=target.at or now(), why=target.why, previous=kept)):
                return

    def missing(self) -> InputError:
        """Returns the error for a use of this alias while it points nowhere."""
        if self.name == LATEST:
            others = ", ".join(references(self.store))
            fix = f"Name one of its aliases: {others}" if others else "`submit` makes one. Or give another --store."
            message = f"{self.store.url} has no latest result yet. {fix}"
        else:
            hint = did_you_mean(self.name, _names(self.store)) or ". `aliases` lists those that there are."
            message = f'there is no alias "{self.name}" in {self.store.url}{hint}'
        return InputError(message, Reason.NOT_FOUND)

    @property
    def _pointer(self) -> str:
        if self.name == LATEST:
            return f"{MODELS if self.full_weights else ADAPTERS}/latest.txt"
        return f"{ALIASES}/{self.name}.txt"

    @property
    def _log(self) -> str:
        return f"{ALIASES}/{self.name}.{MODELS}" if self.full_weights else f"{ALIASES}/{self.name}"

    def _undo(self, present: ResultFolder) -> str:
        return f"promote {present.name}" if self.name == LATEST else f"rollback{self.flag}"

    def _last_move(self) -> tuple[int, Move | None]:
        moves = last_number(self.store, self._log)
        with contextlib.suppress(DamagedError):  # the pointer still says where it points
            return moves, Move.read(self.store, f"{self._log}/{moves}.json") if moves else None
        return moves, None

    def _read(self) -> tuple[int, AliasTarget | None]:
        """Returns the number of moves, and where the alias points once the last of them is complete."""
        moves, move = self._last_move()
        url = move.result if move and not move.is_written else self.url()
        if not url:
            return moves, None
        result = self.result_at(url)
        known = (self.name, result.name, result.url, result.full_weights)
        if move and self.result_at(move.result) == result:
            return moves, AliasTarget(*known, move.by, move.at, move.why, tuple(move.previous))
        return moves, AliasTarget(*known, previous=(move.result, *move.previous) if move else ())

    def _write_pointer(self, url: str, moves: int, target: AliasTarget, by: str) -> None:
        """Completes a move that was interrupted, or mends a pointer that has the store's former URL."""
        if self.url() != url:
            self._swap(moves, Move(result=url, by=by, why=target.why, previous=list(target.previous)))

    def _swap(self, moves_seen: int, move: Move) -> bool:
        number = moves_seen + 1
        if not self.store.create(f"{self._log}/{number}.json", move.encode()):
            return False
        while True:
            self.store.write(self._pointer, move.result.encode())
            self.store.write(f"{self._log}/{number}.json", move.model_copy(update={"is_written": True}).encode())
            # A later move may have written the pointer just before this one did.
            newest, later = self._last_move()
            if newest == number or later is None:
                return True
            number, move = newest, later


def all_in(store: Store) -> list[Alias]:
    """Returns both latest aliases of `store`, which may point nowhere, and then the named ones."""
    latest = [Alias(store, LATEST, full_weights) for full_weights in (False, True)]
    return [*latest, *(Alias(store, name) for name in _names(store))]


def references(store: Store) -> list[str]:
    """Returns the named aliases of `store` as they are written in the place of a result, each with its @."""
    return [ALIAS_SIGN + name for name in _names(store)]


def flag_for(alias: str) -> str:
    """Returns what `promote` and `rollback` need in order to mean the alias of this name, with a space before it."""
    return "" if alias == LATEST else f" --alias {alias}"


def is_alias(reference: str) -> bool:
    """Returns whether `reference`, which stands for a result, is an alias."""
    return reference == LATEST or (reference.startswith(ALIAS_SIGN) and "/" not in reference)


def existing(store: Store, text: str) -> Alias:
    """Returns the alias that `text` names. Latest is that of adapters, or else that of whole models.

    Raises:
        InputError: If it points nowhere.
    """
    for full_weights in (False, True):
        if (alias := Alias.named(store, text, full_weights=full_weights)).url():
            return alias
    raise alias.missing()


def last_moved(store: Store, text: str) -> Alias:
    """Returns the alias in `store` that `text` names. Of the two called latest, that is the one which moved last.

    Raises:
        InputError: If it points nowhere.
    """
    alias = existing(store, text)
    other = Alias.named(store, text, full_weights=True)
    ours, theirs = alias.target(), other.target()
    return other if ours and theirs and theirs.at and (ours.at is None or theirs.at > ours.at) else alias


def resolve(store: Store, text: str) -> ResultFolder:
    """Returns the result that the alias `text` points at. Raises InputError if it points nowhere."""
    alias = existing(store, text)
    return alias.result_at(alias.url())


def _names(store: Store) -> list[str]:
    return sorted(name.removesuffix(".txt") for name in store.list(ALIASES) if name.endswith(".txt"))
