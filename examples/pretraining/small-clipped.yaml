schema_version: 1
recipe: small.yaml
output_dir: sweeps/clipped
set: {checkpoint.keep: 0, checkpoint.save_model: false}
grid: {training.learning_rate: [0.002, 0.005, 0.012]}
seeds: [42, 43, 44]
select: {metric: eval_loss, goal: min}
