# SEP's accuracy probe, which learns the labels in place of entropies.
class_path: layermix.probes.SEP
init_args:
  entropy: null
