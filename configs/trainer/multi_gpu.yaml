# Every GPU of this machine.
trainer:
  accelerator: gpu
  devices: -1
  precision: bf16-mixed
