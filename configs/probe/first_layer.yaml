# L2-LR on the first layer.
class_path: layermix.probes.L2LR
init_args:
  layer: first
