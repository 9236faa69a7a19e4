class_path: layermix.probes.LayerMixSpans
