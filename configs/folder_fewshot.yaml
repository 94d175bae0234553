# Few-shot learning on your own <class>/<image> folders, from a pretrained ResNet-18. Set --data.root.
# Prefer folder_fewshot_cosine.yaml: the squared distance used here trains pretrained features badly.
algorithm: protonet
dataset: folder_fewshot
seed_everything: 0
model:
  norm: metanorm
  norm_options: {scope: example}  # starts as the pretrained network, whatever the support set
  kl_weight: 1.0e-3
  pretrained: timm/resnet18.a1_in1k
  lr: 1.0e-4
  schedule: one_cycle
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
