# For `layermix study`: scaling over models that run on a CPU.
llm:
  format: plain
study:
  names: [scaling]
  models:
    - openai-community/gpt2
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - HuggingFaceTB/SmolLM2-360M-Instruct
