# Your own <site>/<class>/<image> folders, for a new site of which a few unlabelled images are at hand.
# Set --data.root and --data.target: a site to leave out, all for each in turn, or none for the model to ship.
# It trains DINOv2. With --model.norm frozen it trains a ResNet-18, which is faster.
algorithm: site_adaptation
dataset: folder_sites
seed_everything: 0
model:
  norm: native
  pretrained: timm/resnet18.tv_in1k  # for the norms that take the place of batch norm
  lr: null  # a rate that suits the network
  head_lr: 1.0e-3
  schedule: one_cycle
  choose_by: balanced_accuracy
by_norm:
  native:
    pretrained: timm/vit_small_patch14_dinov2.lvd142m
  metanorm_site:
    norm_options: {layers: 10}  # the stem and stages 1 and 2
    kl_weight: 0.1
    hypernet_lr: 1.0e-3
data:
  root: data
  target: null
  image_size: 112
  site_images: 32
  even_classes: true
trainer:
  max_steps: 200
  val_check_interval: 50
  gradient_clip_val: 5.0
