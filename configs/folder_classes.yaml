# An ordinary classifier of your own <class>/<image> folders, from a pretrained ResNet-18. Set --data.root.
# With few images, try first what needs no training: mnorm predict --support FOLDER
algorithm: domain_generalization
dataset: folder_classes
seed_everything: 0
model:
  norm: frozen
  pretrained: timm/resnet18.tv_in1k
  probe_images: 600
  lr: 5.0e-5
  head_lr: 1.0e-3
data:
  root: data
  image_size: 112  # with a GPU, 224 suits the pretrained weights better
  batch_size: 32
trainer:
  max_steps: 200
  val_check_interval: 50
  gradient_clip_val: 5.0
