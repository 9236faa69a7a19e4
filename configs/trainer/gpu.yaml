# One GPU. Before Ampere, use precision 16-mixed.
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
