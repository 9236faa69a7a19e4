# Generalised contrastive PCA, then logistic regression.
class_path: layermix.probes.ContrastivePCA
init_args:
  alpha: null
