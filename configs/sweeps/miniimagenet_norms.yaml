# The norms under ProtoNets, MAML and VERSA on miniImageNet (Table 2 of the MetaNorm paper).
grid:
  seed_everything: [0, 1, 2]
  task:
    protonet_1shot: {config: miniimagenet_protonet.yaml, data.shots: 1}
    protonet_5shot: {config: miniimagenet_protonet.yaml, data.shots: 5}
    maml_1shot: {config: miniimagenet_maml.yaml, data.shots: 1}
    maml_5shot: {config: miniimagenet_maml.yaml, data.shots: 5}
    versa_1shot: {config: miniimagenet_versa.yaml, data.shots: 1}
    versa_5shot:
      config: miniimagenet_versa.yaml
      model: {lr: 1.0e-4, kl_weight: 1.0e-3}
      data: {shots: 5}
      trainer: {max_steps: 100000}
  norm:
    tbn: {model.norm: tbn, tests: {model.query_mode: [example, class]}}
    none: {model.norm: none}
    cbn: {model.norm: cbn}
    ln: {model.norm: ln}
    in: {model.norm: in}
    rn: {model.norm: rn}
    metabn: {model.norm: metabn}
    tasknorm_l: {model.norm: tasknorm_l}
    tasknorm_i: {model.norm: tasknorm_i}
    metanorm_direct: {model.norm: metanorm_direct}
    metanorm_direct_25_queries: {model.norm: metanorm_direct, data.train_queries: 25}
    metanorm: {model.norm: metanorm}
    metanorm_25_queries: {model.norm: metanorm, data.train_queries: 25}
