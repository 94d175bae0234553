# MetaNorm on PACS in the paper's form.
# It has hypernetworks that the channels share, in every layer, and a KL between inferred moments.
# The paper gives no recipe. This one was measured with --data.image_size 112 --trainer.max_steps 200.
extends: pacs_metanorm_short.yaml
model:
  norm_options: null
  kl_weight: 1.0e-3
  hypernet_lr: 1.0e-3
data:
  image_size: 224
trainer:
  max_steps: 2000
