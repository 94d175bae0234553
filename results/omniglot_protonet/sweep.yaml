# ProtoNets on Omniglot: each norm is trained once with 1 shot, and tested on four shapes of episode.
config: omniglot_protonet_short.yaml
tests:
  data.ways: [5, 20]
  data.shots: [1, 5]
grid:
  seed_everything: [0]
  model.norm: [metanorm, metabn, tasknorm_i, tbn, cbn]
