# MetaNorm on PACS, short enough for a CPU. docs/results.md measures it.
# On a CPU with bfloat16 units, add: --trainer.precision bf16-mixed
extends: pacs_metanorm.yaml
model:
  lr: 1.0e-3
data:
  image_size: 112
trainer:
  max_steps: 200
