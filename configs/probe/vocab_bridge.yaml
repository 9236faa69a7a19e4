# One layer, seen through the unembedding.
class_path: layermix.probes.VocabBridge
