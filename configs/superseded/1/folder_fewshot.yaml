algorithm: protonet
dataset: folder_fewshot
seed_everything: 0
model:
  norm: metanorm
  norm_options: {scope: example}
  kl_weight: 1.0e-3
  pretrained: timm/resnet18.a1_in1k
  lr: 1.0e-4
  schedule: one_cycle
data:
  root: data
  image_size: 112
  ways: 5
  shots: 1
  queries: 5
  val_episodes: 50
  test_episodes: 200
trainer:
  max_steps: 200
  val_check_interval: 50
  gradient_clip_val: 5.0
