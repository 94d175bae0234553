# The norms under first-order MAML on Omniglot (Table 13 of the MetaNorm paper, and TaskNorm's MAML table).
config: omniglot_maml.yaml
grid:
  seed_everything: [0, 1, 2]
  task:
    5way_1shot: {data: {ways: 5, shots: 1}}
    5way_5shot: {data: {ways: 5, shots: 5}}
    20way_1shot: {data: {ways: 20, shots: 1}, model.inner_steps: 5}
    20way_5shot: {data: {ways: 20, shots: 5}, model.inner_steps: 5}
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
    metanorm: {model.norm: metanorm}
    metanorm_no_kl: {model.norm: metanorm, model.kl_weight: 0}
