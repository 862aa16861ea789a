"""Whole operations, put together from the layers below. Importing them loads no torch."""
