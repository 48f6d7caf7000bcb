"""torch's quirks, and other people's optimizers. It knows nothing of runs or overrides."""
