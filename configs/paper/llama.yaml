llm:
  name: meta-llama/Llama-3.1-8B
