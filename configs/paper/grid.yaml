# For `layermix study`: the paper's 3 models × 3 datasets. The Llama and the Mistral are gated.
data:
  source: truthfulqa
others: [halueval_dialogue, faithdial]
llm:
  format: plain
cv:
  split: stratified
study:
  names: [scaling]
  models:
    - meta-llama/Llama-3.1-8B
    - mistralai/Mistral-7B-v0.1
    - Qwen/Qwen2.5-7B
