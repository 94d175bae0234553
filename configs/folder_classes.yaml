# An ordinary classifier of your own <class>/<image> folders, from DINOv2. Set --data.root.
# With few images, try first what needs no training: mnorm predict --support FOLDER
algorithm: domain_generalization
dataset: folder_classes
seed_everything: 0
model:
  norm: native  # another norm needs a network with batch norm, such as timm/resnet18.a1_in1k
  pretrained: timm/vit_small_patch14_dinov2.lvd142m
  probe_images: 600
  lr: null  # a rate that suits the network
  head_lr: 1.0e-4
  choose_by: balanced_accuracy
by_norm:
  native: {lr: 5.0e-6}
data:
  root: data
  target: none  # a test set is held out, and no domain
  image_size: 112  # with a GPU, 224 suits the pretrained weights better
  batch_size: 32
  even_classes: true
trainer:
  max_steps: 100
  val_check_interval: 50
  gradient_clip_val: 5.0
