"""The outcome of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    fix: str | None = None
    """None when all is well."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}" + (f". {self.fix}" if self.fix else "")
