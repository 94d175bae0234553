# Few-shot domain generalization with ProtoNets on synthetic glyphs. Needs no download.
extends: generated_fewshot.yaml
dataset: generated_fewshot_domains
data:
  target: paint
  shots: 1
