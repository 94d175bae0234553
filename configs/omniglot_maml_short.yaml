# First-order MAML with MetaNorm on Omniglot, short enough for a CPU. Its _tuned form takes longer, and learns far more.
extends: omniglot_maml.yaml
model:
  lr: 1.0e-2
  schedule: one_cycle
  inner_steps: 3
data:
  queries: 5
trainer:
  max_steps: 1000
