# Few-shot domain generalization with ProtoNets on synthetic glyphs. Needs no download.
extends: generated_fewshot.yaml
dataset: generated_fewshot_domains
model:
  norm: metanorm
  lr: 3.0e-3
by_norm:
  metanorm: {hypernet_lr: null}
data:
  target: paint
  shots: 1
trainer:
  val_check_interval: 100
