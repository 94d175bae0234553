# The demo: ProtoNets with gated MetaNorm on synthetic glyphs. Needs no download.
algorithm: protonet
dataset: generated_fewshot
seed_everything: 0
model:
  norm: metanorm_gated
  filters: 32
  lr: 1.0e-2
  schedule: one_cycle
by_norm:
  metanorm_gated: {norm_options: {hidden: 32, kl_target: computed}, kl_weight: 0.1, hypernet_lr: 1.0e-3}
  metanorm: {hypernet_lr: 1.0e-3}
  metanorm_direct: {hypernet_lr: 1.0e-3}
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
