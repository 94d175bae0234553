# CNAPs with TaskNorm-I on Meta-Dataset, as in the TaskNorm paper.
# ImageNet weights have seen ILSVRC's test classes. The published runs started from weights that had not.
algorithm: cnaps
dataset: metadataset
seed_everything: 0
model:
  norm: tasknorm_i
  pretrained: timm/resnet18.a1_in1k
  lr: 1.0e-3
data:
  root: data
  train_max_ways: 40
  train_max_support: 400
  batch_size: 16
  num_workers: 4
  val_episodes: 200  # from each source
  test_episodes: 600
trainer:
  max_steps: 3750  # 60,000 tasks
  val_check_interval: 625
  accumulate_grad_batches: 16  # one task in memory at a time; divide it by the number of devices
