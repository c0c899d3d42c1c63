"""The pilot: short cross-validated runs of the booster, which choose its regularization."""
