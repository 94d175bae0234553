# The demo: ProtoNets with MetaNorm on synthetic glyphs. Needs no download.
algorithm: protonet
dataset: generated_fewshot
seed_everything: 0
model:
  norm: metanorm
  norm_options: {gated: true, hidden: 32, kl_target: computed}
  kl_weight: 0.1
  filters: 32
  lr: 1.0e-2
  hypernet_lr: 1.0e-3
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
  val_check_interval: 200
