# ProtoNets on miniImageNet, all from the same pretrained weights. Each is trained with 1 shot, and tested with 1 and 5.
config: miniimagenet_protonet_pretrained.yaml
trainer: {precision: bf16-mixed}
tests:
  data.shots: [1, 5]
grid:
  seed_everything: [0, 1, 2]
  model.norm: [metanorm_gated, metabn, tasknorm_i]
