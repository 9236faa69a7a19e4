format_version: 1
output: study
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
trainer: {}
study:
  names:
  - layers
  layer: null
  pooling: last
  category_column: category
  questions: 200
  alphas:
  - -2.0
  - -1.0
  - 0.0
  - 1.0
  - 2.0
  units: shift
  random_directions: 10
  preamble: ''
  models: []
