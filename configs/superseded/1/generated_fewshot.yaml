algorithm: protonet
dataset: generated_fewshot
seed_everything: 0
model:
  norm: metanorm
  filters: 32
  lr: 3.0e-3
  schedule: one_cycle
data:
  ways: 5
  shots: 5
  queries: 10
  train_queries: 5
  val_episodes: 50
  test_episodes: 200
trainer:
  max_steps: 400
  val_check_interval: 100
