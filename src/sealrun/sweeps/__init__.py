"""Grids of plans: frozen, run, audited and compared."""
