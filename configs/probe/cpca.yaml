# Contrastive PCA (Abid et al. 2018), then logistic regression.
class_path: layermix.probes.ContrastivePCA
