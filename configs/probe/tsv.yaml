# The offline form of the truthfulness separator vector (Park et al. 2025).
class_path: layermix.probes.TSV
