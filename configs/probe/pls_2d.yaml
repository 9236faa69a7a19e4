# The paper's "2D subspace probe".
class_path: layermix.probes.PLS
init_args:
  k: 2
