# The first stage of miniimagenet_protonet_pretrained.yaml: Conv-4 as a classifier of the 64 training classes.
# On a CPU with bfloat16 units, add: --trainer.precision bf16-mixed
extends: pretraining.yaml
dataset: miniimagenet
seed_everything: 0
model:
  backbone: conv4_no_last_relu
  filters: 32
data:
  root: data
  augment: crop
  val_episodes: 400
trainer:
  max_steps: 48000  # 100 epochs
  val_check_interval: 4000
