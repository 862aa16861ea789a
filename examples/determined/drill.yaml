# det experiment create drill.yaml .
name: sealrun-drill
entrypoint: python -m sealrun drill
environment:
  image: your-image-with-sealrun
resources:
  slots_per_trial: 1
searcher:
  name: single
  metric: loss
max_restarts: 2           # the drill pauses itself halfway, and Determined counts that as a restart
