format_version: 1
output: train
cache_dir: null
seed: 0
data:
  text_column: null
  prompt_column: null
  response_column: null
  messages_column: null
  right_column: null
  wrong_column: null
  source: planted.npz
  limit: null
  label_column: null
  hallucinated_label: null
  group_column: null
  subset: null
  split: null
  begin_tags: []
others: []
llm:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: null
  dtype: auto
  format: auto
  template: null
  max_length: 8192
  poolings:
  - last
  - mean
  packing: true
  batch_tokens: null
  device_map: null
  trust_remote_code: false
cv:
  split: grouped
  folds: 2
  inner_folds: 2
wandb:
  mode: null
  project: null
  entity: null
  log_text: false
trainer:
  gradient_clip_val: 1
probe:
  class_path: layermix.probes.LayerMix
  init_args:
    member:
      class_path: layermix.probes.MLP
      init_args:
        widths:
        - 256
        dropout: 0.3
        lr: 0.001
        weight_decay: 0.01
        batch_size: 128
        epochs: 2
        layer: null
        pooling: last
    selector:
      class_path: layermix.probes.TopK
      init_args:
        k: 2
name: layermix
threshold:
  false_positive_rate: null
  recall: 0.8
