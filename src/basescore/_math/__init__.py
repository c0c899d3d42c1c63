"""Losses, regularization and step functions, independent of any booster or estimator."""
