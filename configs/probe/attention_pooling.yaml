# A linear probe on the middle layer's tokens, pooled by learned attention.
class_path: layermix.probes.AttentionPooling
