# The paper's Algorithm 1: L2-LR on the five best layers, probabilities averaged.
class_path: layermix.probes.LayerMix
init_args:
  member:
    class_path: layermix.probes.L2LR
  selector:
    class_path: layermix.probes.TopK
