# The next-token distribution over depth.
class_path: layermix.probes.LogitFlow
