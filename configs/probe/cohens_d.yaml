# The five layers with the largest Cohen's d.
class_path: layermix.probes.LayerMix
init_args:
  member:
    class_path: layermix.probes.L2LR
  selector:
    class_path: layermix.probes.CohensD
