# A domain-adversarial MLP. It needs --others, or a column `domain`.
class_path: layermix.probes.DAFT
