# L2-LR on the middle layer.
class_path: layermix.probes.L2LR
init_args:
  layer: middle
