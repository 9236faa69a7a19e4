# The five layers with the largest Cohen's d, weighted by it, as in the paper's public code.
class_path: layermix.probes.LayerMix
init_args:
  member:
    class_path: layermix.probes.L2LR
  selector:
    class_path: layermix.probes.CohensD
    init_args: {weighted: true}
