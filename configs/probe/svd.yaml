# Logistic regression on 100 principal components.
class_path: layermix.probes.SVD
