# First-order MAML with MetaNorm on Omniglot, as in Appendix D of the MetaNorm paper.
# It has not been run at this length. omniglot_maml_tuned.yaml is the recipe that was measured.
# For 5 shots add: --data.shots 5
# For 20 ways add: --data.ways 20 --model.inner_steps 5
algorithm: maml
dataset: omniglot
seed_everything: 0
model:
  norm: metanorm_gated  # validates as well as metanorm, in well under half the time
  filters: 32
  lr: 1.0e-3
  inner_lr: 0.4  # on the mean cross-entropy
  inner_steps: 1
  test_inner_steps: 10
  first_order: true
by_norm:
  metanorm_gated: {norm_options: {hidden: 32, kl_target: computed}, kl_weight: 0.1}
  metanorm_direct: {first_order: false, equal_head: true}  # one first-order step does not train it from scratch
data:
  root: data
  ways: 5
  shots: 1
  queries: null  # as many as shots
  batch_size: 4
  val_episodes: 200
  test_episodes: 600
trainer:
  max_steps: 60000
  val_check_interval: 1000
