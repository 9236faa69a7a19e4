# Cross-layer attention with a supervised contrastive loss (Suresh et al. 2025).
class_path: layermix.probes.CLAP
