# For `layermix study`: 0.5B to 70B. The paper's text names the Llama, Mistral and Qwen families, so
# the choice within them is ours. The cache needs about 200 GB; `device_map` spreads the largest.
data:
  source: truthfulqa
others: [halueval_dialogue, faithdial]
llm:
  format: plain
  device_map: auto
cv:
  split: stratified
study:
  names: [scaling]
  models:
    - Qwen/Qwen2.5-0.5B
    - Qwen/Qwen2.5-0.5B-Instruct
    - Qwen/Qwen2.5-1.5B
    - Qwen/Qwen2.5-3B
    - Qwen/Qwen2.5-7B
    - Qwen/Qwen2.5-7B-Instruct
    - Qwen/Qwen2.5-14B
    - Qwen/Qwen2.5-32B
    - meta-llama/Llama-3.2-1B
    - meta-llama/Llama-3.2-3B
    - meta-llama/Llama-3.1-8B
    - meta-llama/Llama-3.1-8B-Instruct
    - meta-llama/Llama-3.1-70B
    - mistralai/Mistral-7B-v0.1
    - mistralai/Mistral-7B-Instruct-v0.1
    - mistralai/Mistral-Nemo-Base-2407
