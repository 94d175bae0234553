# The norms under VERSA on Omniglot (Table 14 of the MetaNorm paper).
config: omniglot_versa.yaml
grid:
  seed_everything: [0, 1, 2]
  task:
    5way_1shot: {data: {ways: 5, shots: 1}}
    5way_5shot: {data: {ways: 5, shots: 5}}
    20way_1shot: {data: {ways: 20, shots: 1}, trainer.max_steps: 100000}
    20way_5shot: {data: {ways: 20, shots: 5}, trainer.max_steps: 60000}
  norm:
    tbn: {model.norm: tbn, tests: {model.query_mode: [example, class]}}
    none: {model.norm: none}
    cbn: {model.norm: cbn}
    metabn: {model.norm: metabn}
    tasknorm_l: {model.norm: tasknorm_l}
    tasknorm_i: {model.norm: tasknorm_i}
    metanorm_direct: {model.norm: metanorm_direct}
    metanorm: {model.norm: metanorm}
