# A W&B sweep: `wandb sweep configs/sweep.yaml`, then `wandb agent` with the id that it prints.
# Add your own options to `command`. All runs share one activation cache.
project: layermix
program: layermix
command: ["${program}", train, --wandb.mode=online, "${args}"]
method: grid
metric: {name: auroc, goal: maximize}
parameters:
  probe.member.C:
    values: [0.0001, 0.001, 0.01, 0.1]
  probe.member.pooling:
    values: [last, mean]
  probe.selector.k:
    values: [1, 3, 5, 7]
