# Subspace pseudo-labels and an MLP (Du et al. 2024).
class_path: layermix.probes.HaloScope
