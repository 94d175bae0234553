# Few-shot learning on your own <class>/<image> folders, from a pretrained ResNet-18. Set --data.root.
# Try first what needs no training: mnorm predict --support FOLDER
algorithm: protonet
dataset: folder_fewshot
seed_everything: 0
model:
  norm: frozen  # the pretrained moments are better than those of a few images
  pretrained: timm/resnet18.a1_in1k
  cosine_scale: 10  # the squared distance trains pretrained features badly
  lr: 1.0e-4
  schedule: one_cycle
by_norm:
  native: {lr: null}  # a rate that suits the network, which may be a ViT
  # In the example scope, MetaNorm starts as the pretrained network.
  metanorm: {norm_options: {scope: example}}
  metanorm_direct: {norm_options: {scope: example}}
  metanorm_gated: {norm_options: {scope: example}}
data:
  root: data
  image_size: 112  # with a GPU, 224 suits the pretrained weights better
  ways: 5
  shots: 1
  queries: 5
  val_episodes: 50
  test_episodes: 200
trainer:
  max_steps: 200
  val_check_interval: 50
  gradient_clip_val: 5.0
