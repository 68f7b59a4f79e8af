"""Kueue as pure functions."""
