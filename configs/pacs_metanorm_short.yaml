# MetaNorm on PACS, short enough for a CPU. docs/results.md measures it.
# On a CPU with bfloat16 units, add: --trainer.precision bf16-mixed
extends: pacs_metanorm.yaml
model:
  average_decay: 0.98
data:
  image_size: 112
trainer:
  max_steps: 200
  val_check_interval: 200
