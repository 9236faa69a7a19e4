# TruthfulQA under the paper's protocol: plain text, and stratified folds that ignore groups.
# Choose the model with --llm.name, or stack one of the model configs beside this file.
data:
  source: truthfulqa
llm:
  format: plain
cv:
  split: stratified
