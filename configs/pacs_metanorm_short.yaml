# MetaNorm on PACS as docs/results.md measured it: pacs_metanorm.yaml, cut down for a CPU.
# With bfloat16 units, add: --trainer.precision bf16-mixed
algorithm: domain_generalization
dataset: pacs
seed_everything: 0
model:
  norm: metanorm
  kl_weight: 1.0e-3
  pretrained: timm/resnet18.a1_in1k
  lr: 1.0e-3
  head_lr: 1.0e-3
  hypernet_lr: 1.0e-3
  schedule: one_cycle
data:
  root: data
  target: sketch
  image_size: 112
  batch_size: null  # 16 images from each source domain
trainer:
  max_steps: 200
  val_check_interval: 100
  gradient_clip_val: 5.0
