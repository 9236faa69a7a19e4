# PLS-DA with five components.
class_path: layermix.probes.PLS
