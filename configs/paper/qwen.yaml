llm:
  name: Qwen/Qwen2.5-7B
