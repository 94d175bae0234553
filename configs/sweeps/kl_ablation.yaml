# MetaNorm with and without its KL term, in its three forms (Tables 1, 11 and 12 of its paper).
grid:
  seed_everything: [0, 1, 2]
  task:
    maml_1shot: {config: miniimagenet_maml.yaml, data: {shots: 1, train_queries: 25}}
    maml_5shot: {config: miniimagenet_maml.yaml, data: {shots: 5, train_queries: 25}}
    protonet_1shot: {config: miniimagenet_protonet.yaml, data: {shots: 1, train_queries: 25}}
    protonet_5shot: {config: miniimagenet_protonet.yaml, data: {shots: 5, train_queries: 25}}
    versa_1shot: {config: miniimagenet_versa.yaml, data: {shots: 1, train_queries: 25}}
    versa_5shot:
      config: miniimagenet_versa.yaml
      model: {lr: 1.0e-4, kl_weight: 1.0e-3}
      data: {shots: 5, train_queries: 25}
      trainer: {max_steps: 100000}
    pacs_art_painting: {config: pacs_metanorm.yaml, data.target: art_painting}
    pacs_cartoon: {config: pacs_metanorm.yaml, data.target: cartoon}
    pacs_photo: {config: pacs_metanorm.yaml, data.target: photo}
    pacs_sketch: {config: pacs_metanorm.yaml, data.target: sketch}
    officehome_art: {config: officehome_metanorm.yaml, data.target: art}
    officehome_clipart: {config: officehome_metanorm.yaml, data.target: clipart}
    officehome_product: {config: officehome_metanorm.yaml, data.target: product}
    officehome_real_world: {config: officehome_metanorm.yaml, data.target: real_world}
  model.norm: [metanorm_direct, metanorm, metanorm_gated]
  kl:
    with: {}
    without: {model.kl_weight: 0}
