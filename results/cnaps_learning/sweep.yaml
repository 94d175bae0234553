# CNAPs on Meta-Dataset's records, beside the same networks untrained.
# Set --data.root to a folder that holds Omniglot's records: docs/data.md says how to make them.
config: metadataset_cnaps.yaml
data:
  train_sources: [omniglot]
  val_sources: [omniglot]
  test_sources: [omniglot]
  image_size: 56
  train_max_ways: 8
  train_max_support: 24
  batch_size: 1
  num_workers: 0
  val_episodes: 10
  test_episodes: 40
trainer: {max_steps: 300, val_check_interval: 150, accumulate_grad_batches: 1}
grid:
  seed_everything: [0]
  model.norm: [metanorm, metabn]
  training:
    trained: {}
    untrained: {model.lr: 0, trainer.max_steps: 1}
