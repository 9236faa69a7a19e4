# L2-regularised logistic regression on one layer.
class_path: layermix.probes.L2LR
