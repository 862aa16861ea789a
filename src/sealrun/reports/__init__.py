"""Self-contained HTML pages for runs, sweeps and learners."""
