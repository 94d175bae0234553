# Few-shot domain generalization with ProtoNets on synthetic glyphs. Needs no download.
extends: generated_fewshot.yaml
dataset: generated_fewshot_domains
model:  # MetaNorm in the paper's form
  norm_options: null
  kl_weight: 1.0e-3
  lr: 3.0e-3
  hypernet_lr: null
data:
  target: paint
  shots: 1
trainer:
  val_check_interval: 100
