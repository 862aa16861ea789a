# Small enough for one CPU core. Holdouts of this size show only large gains: see docs/learner.md.
schema_version: 1
recipe: recipe.yaml
home: home
scorer: tool_call
max_new_tokens: 80
holdouts: {dev: 20, test: 60, fresh: 40}
trigger: {min_new_rows: 100, max_rounds: 20, monitor_hours: 24}
promotion: {alpha: 0.05, min_gain: 0.0, max_regression: 0.02}
strategies:
  - {kind: all, last_round: 1}
  - {kind: replay, first_round: 2, replay_ratio: 0.5}
mining: {max_rows: 10, scan_rows: 20}
serve: {rows: 10}
