"""Real storage servers on loopback."""
