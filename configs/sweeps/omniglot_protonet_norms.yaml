# The norms under ProtoNets on Omniglot (Table 15 of the MetaNorm paper). Each run is tested with 5 and 20 ways.
config: omniglot_protonet.yaml
tests:
  data.ways: [5, 20]
grid:
  seed_everything: [0, 1, 2]
  data.shots: [1, 5]
  norm:
    tbn: {model.norm: tbn, tests: {data.ways: [5, 20], model.query_mode: [all, example, class]}}
    none: {model.norm: none}
    cbn: {model.norm: cbn}
    rn: {model.norm: rn}
    metabn: {model.norm: metabn}
    tasknorm_l: {model.norm: tasknorm_l}
    tasknorm_i: {model.norm: tasknorm_i}
    metanorm: {model.norm: metanorm}
    metanorm_direct: {model.norm: metanorm_direct}
