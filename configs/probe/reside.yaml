# Differences of adjacent layers.
class_path: layermix.probes.RESIDE
