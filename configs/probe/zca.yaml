# ZCA whitening, then L2-LR. Whitening all principal components is the same up to a rotation.
class_path: layermix.probes.SVD
init_args:
  k: null
  C: 0.001
