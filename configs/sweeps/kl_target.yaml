# p in KL(q‖p): inferred by the hypernetworks, as in the MetaNorm paper, or computed from the images.
grid:
  seed_everything: [0, 1, 2]
  task:
    protonet_1shot: {config: miniimagenet_protonet.yaml, data: {shots: 1, train_queries: 25}}
    protonet_5shot: {config: miniimagenet_protonet.yaml, data: {shots: 5, train_queries: 25}}
    pacs_art_painting: {config: pacs_metanorm.yaml, data.target: art_painting}
    pacs_cartoon: {config: pacs_metanorm.yaml, data.target: cartoon}
    pacs_photo: {config: pacs_metanorm.yaml, data.target: photo}
    pacs_sketch: {config: pacs_metanorm.yaml, data.target: sketch}
  model.norm: [metanorm_direct, metanorm]
  model.norm_options.kl_target: [inferred, computed]
