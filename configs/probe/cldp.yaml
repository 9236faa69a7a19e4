# Fisher projections at 15 layers.
class_path: layermix.probes.CLDP
