# Under torchrun or SLURM, with one task per GPU. All nodes must see --cache_dir and --output.
trainer:
  accelerator: gpu
  devices: 8
  num_nodes: 2
  precision: bf16-mixed
