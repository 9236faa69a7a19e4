# The paper says "Mistral-7B" and gives no version.
llm:
  name: mistralai/Mistral-7B-v0.1
