"""This trainer beside its peers, on the same rows. See docs/performance.md."""
