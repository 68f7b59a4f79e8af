"""Writes scores as text, for the terminal, the log and the pages."""


def format_score(value: float | None, decimals: int = 4) -> str:
    """Returns a metric's `value` as text. None stands for a scorer that failed on every answer."""
    return "no score" if value is None else f"{value:.{decimals}f}"
