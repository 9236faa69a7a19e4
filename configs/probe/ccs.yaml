# Contrast-consistent search (Burns et al. 2022).
class_path: layermix.probes.CCS
