"""Conversion and validation of user input."""
