# det experiment create experiment.yaml .
name: sealrun-example
entrypoint: python -m sealrun train --workers 2 recipe.yaml
environment:
  image: your-image-with-sealrun
resources:
  slots_per_trial: 2
  is_single_node: true
searcher:
  name: single            # the plan gives the length
  metric: eval_loss
  smaller_is_better: true
max_restarts: 5
checkpoint_storage:
  save_trial_latest: 2    # so that a damaged checkpoint has one to fall back to
