# ProtoNets with MetaNorm on Meta-Dataset, fine-tuning a pretrained ResNet-18.
# ImageNet weights have seen ILSVRC's test classes. The published runs started from weights that had not.
algorithm: protonet
dataset: metadataset
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-3
  pretrained: timm/resnet18.a1_in1k
  lr: 1.0e-4
data:
  root: data
  train_max_ways: 40
  train_max_support: 400
  batch_size: 16
  num_workers: 4
  val_episodes: 200  # from each source
  test_episodes: 600
trainer:
  max_steps: 5000  # 80,000 tasks
  val_check_interval: 625
  accumulate_grad_batches: 16  # one task in memory at a time; divide it by the number of devices
