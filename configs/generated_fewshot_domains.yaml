# Few-shot domain generalization with ProtoNets on synthetic glyphs. Needs no download.
algorithm: protonet
dataset: generated_fewshot_domains
seed_everything: 0
model:
  norm: metanorm
  filters: 32
  lr: 3.0e-3
  schedule: one_cycle
data:
  target: paint
  ways: 5
  shots: 1
  queries: 10
  train_queries: 5
  val_episodes: 50
  test_episodes: 200
trainer:
  max_steps: 400
  val_check_interval: 100
