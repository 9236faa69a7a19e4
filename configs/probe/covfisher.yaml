# The axes on which the class covariances differ.
class_path: layermix.probes.CovFisher
