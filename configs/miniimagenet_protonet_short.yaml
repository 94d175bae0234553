# ProtoNets with MetaNorm on miniImageNet as docs/results.md measured them: miniimagenet_protonet.yaml, cut down for a CPU.
algorithm: protonet
dataset: miniimagenet
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-4
  filters: 32
  cosine_scale: 10  # learns faster than the paper's squared distance
  lr: 3.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  root: data
  ways: 5
  shots: 1
  queries: 15
  train_queries: 15
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 2000
  val_check_interval: 1000
