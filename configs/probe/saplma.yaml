# Azaria and Mitchell 2023, with the widths and schedule of code built on theirs.
class_path: layermix.probes.MLP
init_args:
  widths: [256, 128, 64]
  dropout: 0.0
  weight_decay: 0.0
  batch_size: 32
  epochs: 5
