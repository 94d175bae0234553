# Your own <site>/<class>/<image> folders, for a new site of which a few unlabelled images are at hand.
# Set --data.root and --data.target: a site to leave out, all for each in turn, or none for the model to ship.
# On a CPU with bfloat16 units, add: --trainer.precision bf16-mixed
algorithm: site_adaptation
dataset: folder_sites
seed_everything: 0
model:
  norm: metanorm_site
  pretrained: timm/resnet18.tv_in1k
  lr: null  # a rate that suits the network
  head_lr: 1.0e-3
  schedule: one_cycle
  choose_by: balanced_accuracy
by_norm:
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
  augment: zoom  # the made sites change the colours
trainer:
  max_steps: 200
  val_check_interval: 50
  gradient_clip_val: 5.0
