# Both poolings and block updates, with C and weights chosen by inner cross-validation.
class_path: layermix.probes.LayerMixPlus
