"""Comparison of init scores by cross-validation."""
