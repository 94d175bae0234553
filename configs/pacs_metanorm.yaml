# Gated MetaNorm on PACS: a pretrained ResNet-18 at 224 px, tested on the domain that data.target holds out.
# docs/results.md says how the recipe was chosen. On a CPU, take pacs_metanorm_short.yaml.
algorithm: domain_generalization
dataset: pacs
seed_everything: 0
model:
  norm: metanorm_gated
  pretrained: timm/resnet18.a1_in1k
  lr: 5.0e-4
  head_lr: 1.0e-3
  average_decay: 0.996
by_norm:
  native: {lr: null}  # a rate that suits the network, which may be a ViT
  metanorm_gated:
    norm_options: {layers: 10, hidden: 32, kl_target: computed}  # the stem and stages 1 and 2
    kl_weight: 0.1
    hypernet_lr: 2.0e-4  # a higher rate can diverge
  instcal: {hypernet_lr: 1.0e-3}
data:
  root: data
  target: sketch
  image_size: 224
  batch_size: null  # 16 images from each source domain
  augment: styles
trainer:
  max_steps: 1200
  val_check_interval: 100
  gradient_clip_val: 5.0
