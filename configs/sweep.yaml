# A grid over C, the pooling and K. Add your own options to `command`. All runs share one cache.
# Here, with no server: `layermix sweep configs/sweep.yaml`.
# Through W&B: `wandb sweep configs/sweep.yaml`, then `wandb agent` with the id that it prints.
project: layermix
program: layermix
command: ["${program}", train, "${args}"]
method: grid
metric: {name: auroc, goal: maximize}
parameters:
  probe.member.C:
    values: [0.0001, 0.001, 0.01, 0.1]
  probe.member.pooling:
    values: [last, mean]
  probe.selector.k:
    values: [1, 3, 5, 7]
