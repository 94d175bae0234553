# ProtoNets with MetaNorm on miniImageNet, as in Appendix D of the MetaNorm paper.
# It has not been run at this length. miniimagenet_protonet_tuned.yaml is the recipe that was measured.
# For 5 shots add: --data.shots 5
algorithm: protonet
dataset: miniimagenet
seed_everything: 0
model:
  norm: metanorm
  filters: 32
  lr: 1.0e-3
by_norm:
  metanorm: {kl_weight: 1.0e-4}
  metanorm_direct: {kl_weight: 1.0e-4}
  metanorm_gated: {kl_weight: 1.0e-4}
data:
  root: data
  ways: 5
  shots: 1
  queries: 15
  train_ways: 20
  train_queries: 15
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 60000
  val_check_interval: 1000
