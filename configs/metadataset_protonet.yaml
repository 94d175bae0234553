# ProtoNets with MetaNorm on Meta-Dataset, fine-tuning a pretrained ResNet-18.
# ImageNet weights have seen ILSVRC's test classes. The published runs started from weights that had not.
extends: metadataset_cnaps.yaml
algorithm: protonet
model:
  norm: metanorm
  lr: 1.0e-4
trainer:
  max_steps: 5000  # 80,000 tasks
