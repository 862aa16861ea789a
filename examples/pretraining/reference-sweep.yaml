# 5 × 4 × 4 settings × 3 seeds = 240 runs, ranked by their mean final loss on the whole validation split.
schema_version: 1
recipe: reference.yaml
output_dir: sweeps/reference
set: {checkpoint.keep: 0, checkpoint.save_model: false}
grid:
  training.learning_rate: [0.0056, 0.008, 0.01, 0.0112, 0.016]
  training.adam_beta1: [0.9, 0.925, 0.95, 0.975]
  training.adam_beta2: [0.95, 0.98, 0.99, 0.999]
seeds: [42, 43, 44]
select: {metric: eval_loss, goal: min}
