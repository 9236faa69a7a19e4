format_version: 2
data:
  text_column: null
  prompt_column: null
  context_column: null
  response_column: null
  messages_column: null
  right_column: null
  wrong_column: null
  ignore_columns: null
  encoding: null
  sheet: null
  source: rows.jsonl
  limit: null
  label_column: null
  spans_column: null
  hallucinated_label: null
  factual_label: null
  group_column: null
  split_column: null
  unit: response
  subset: null
  split: null
  begin_tags: []
  test_source: null
  validation_source: null
output: layermix
cache_dir: cache
seed: 0
others: []
llm:
  name: model
  revision: null
  dtype: float32
  format: auto
  template: null
  max_length: 8192
  poolings:
  - last
  - mean
  layers: []
  packing: true
  batch_tokens: null
  device_map: null
  trust_remote_code: false
  signal: output
cv:
  split: grouped
  folds: 2
  inner_folds: 2
  seed: null
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
  log_text: false
trainer: {}
probe:
  class_path: layermix.probes.LayerMix
  init_args:
    member:
      class_path: layermix.probes.L2LR
      init_args:
        C: 0.001
        layer: null
        pooling: last
    selector:
      class_path: layermix.probes.TopK
      init_args:
        k: 5
name: LayerMix
threshold:
  false_positive_rate: null
  recall: null
slices: []
