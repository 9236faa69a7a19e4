# Two CPU processes: the distributed path, without a GPU.
trainer:
  accelerator: cpu
  devices: 2
