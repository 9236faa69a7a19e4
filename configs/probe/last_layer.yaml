# L2-LR on the last layer.
class_path: layermix.probes.L2LR
init_args:
  layer: last
