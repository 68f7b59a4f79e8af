"""What a worker tells the job's journal."""

import dataclasses

from workloads.artifacts.journal import Journal
from workloads.artifacts.timeline import Phase
from workloads.trainer.contract import Progress


@dataclasses.dataclass(frozen=True)
class Reporter:
    """Passes a worker's reports to the journal, which only rank 0 has."""

    journal: Journal | None

    def phase(self, text: str, begins: Phase | None = None) -> None:
        """Reports in `text` what the job is doing now, and which phase of its timeline `begins`, if any."""
        if self.journal:
            self.journal.phase(text, begins)

    def note(self, text: str) -> None:
        """Reports one line, for the user and the log."""
        if self.journal:
            self.journal.note(text)

    def progress(self, progress: Progress) -> None:
        """Reports the figures of a step."""
        if self.journal:
            self.journal.progress({name: value for name, value in vars(progress).items() if value is not None})

    def checkpointed(self, step: int) -> None:
        """Reports that the checkpoint at `step` is stored."""
        if self.journal:
            self.journal.checkpointed(step)
