# Fisher's discriminant under Ledoit-Wolf shrinkage.
class_path: layermix.probes.LDA
