# The paper's own MetaNorm, metanorm_direct, on PACS.
# The paper gives no recipe, so this is that of pacs_metanorm_short.yaml, larger and longer. It was measured only at 112 px.
extends: pacs_metanorm_short.yaml
model:
  norm: metanorm_direct
data:
  image_size: 224
trainer:
  max_steps: 2000
