# Logistic regression with a vanishing penalty.
class_path: layermix.probes.Unregularized
