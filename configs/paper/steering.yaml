# For `layermix study`: the paper's intervention (its Appendix R).
data:
  source: truthfulqa
llm:
  name: Qwen/Qwen2.5-7B
  format: plain
study:
  names: [steering]
  layer: 18
  units: unit
  questions: null
