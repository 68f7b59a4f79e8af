"""The job's keys that say which rows are used, and how they are read."""

from pydantic import NonNegativeInt, PositiveInt

from workloads.files import Strict


class Source(Strict):
    data: str | None = None
    """The training rows: a file, a folder or a URL. By default data/ in the store, or on this machine a sample."""
    eval_data: str | None = None
    """The held-out rows. By default the folder's val file, or else a seeded split of the training rows."""
    max_samples: PositiveInt | None = None
    """Train on at most this many rows."""
    max_eval_samples: PositiveInt | None = None
    """Hold out at most this many rows."""
    max_length: PositiveInt = 2048
    """The most tokens that a row may have."""
    seed: NonNegativeInt = 0
    """Fixes the split, the order of rows and the adapter's first values."""
