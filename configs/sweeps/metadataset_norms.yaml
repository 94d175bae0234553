# The norms under ProtoNets and CNAPs on Meta-Dataset (Table 16 of the MetaNorm paper, and TaskNorm's tables).
grid:
  seed_everything: [0]
  learner:
    protonet: {config: metadataset_protonet.yaml}
    cnaps: {config: metadataset_cnaps.yaml}
  model.norm: [tbn, frozen, cbn, brn, ln, in, rn, metabn, tasknorm_r, tasknorm_l, tasknorm_i, metanorm_direct, metanorm]
