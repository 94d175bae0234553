# Published accuracies in percent, ± their 95% intervals, from Du et al., "MetaNorm: Learning to Normalize
# Few-Shot Batches Across Domains", ICLR 2021. published.py says when a run's protocol is the same.
# IBN is left out: the paper does not say which.
compared_with: {metanorm_direct: MetaNorm, metanorm: MetaNorm}  # our norms whose row has another name here
paper_options: [hidden=128, kl_target=inferred, scope=support]  # a run with any other option is another model
# queries: the test queries a class, where that is not the shots. images: the size of each target.
# classes: the training, validation and test classes, in the paper's split and in Vinyals' lists.
tables:
- source: the MetaNorm paper's Table 15
  dataset: omniglot
  classes: [[1100, 100, 423], [1028, 172, 423]]
  algorithm: protonet
  image_size: 28
  queries: 15
  columns: [5-way 1-shot, 5-way 5-shot, 20-way 1-shot, 20-way 5-shot]
  rows:
    tbn: [98.4±0.2, 99.6±0.2, 94.5±0.2, 98.6±0.1]
    tbn query_mode=example: [98.4±0.2, 99.5±0.2, 94.3±0.2, 98.5±0.1]
    tbn query_mode=class: [98.4±0.2, 99.3±0.2, 94.2±0.2, 98.4±0.1]
    none: [94.6±0.7, 95.5±0.1, 91.7±0.3, 94.3±0.2]
    cbn: [98.5±0.2, 99.6±0.1, 94.5±0.2, 98.6±0.1]
    rn: [98.0±0.2, 99.6±0.1, 94.1±0.2, 98.6±0.1]
    metabn: [98.4±0.2, 99.6±0.1, 94.5±0.2, 98.6±0.1]
    tasknorm_l: [98.6±0.2, 99.6±0.1, 95.0±0.2, 98.7±0.1]
    tasknorm_i: [98.4±0.2, 99.6±0.2, 93.4±0.2, 98.6±0.1]
    MetaNorm: [98.9±0.2, 99.7±0.2, 95.8±0.2, 98.9±0.2]
- source: the MetaNorm paper's Table 13, whose baselines are the best of 10 inner steps on test data
  dataset: omniglot
  classes: [[1100, 100, 423], [1028, 172, 423]]
  algorithm: maml
  image_size: 28
  columns: [5-way 1-shot, 5-way 5-shot, 20-way 1-shot, 20-way 5-shot]
  rows:
    tbn: [98.4±0.7, 99.2±0.2, 90.9±0.5, 96.6±0.2]
    tbn query_mode=example: [21.6±1.3, 22.0±0.5, 3.7±0.2, 5.5±0.2]
    tbn query_mode=class: [21.6±1.3, 23.2±0.5, 3.7±0.2, 14.5±0.3]
    none: [92.6±0.9, 90.7±0.1, 84.3±0.4, 91.7±0.2]
    cbn: [20.1±0.0, 20.0±0.0, 5.0±0.0, 5.0±0.0]
    rn: [92.6±0.9, 98.2±0.2, 89.0±0.6, 96.8±0.2]
    metabn: [91.8±0.9, 98.1±0.3, 89.6±0.5, 96.4±0.2]
    tasknorm_l: [94.0±0.8, 98.0±0.3, 89.6±0.5, 96.4±0.2]
    tasknorm_i: [94.4±0.8, 98.6±0.2, 90.0±0.5, 96.3±0.2]
    MetaNorm: [98.8±0.5, 99.3±0.2, 91.3±0.5, 97.1±0.2]
- source: the MetaNorm paper's Table 14
  dataset: omniglot
  classes: [[1100, 100, 423], [1028, 172, 423]]
  algorithm: versa
  image_size: 28
  columns: [5-way 1-shot, 5-way 5-shot, 20-way 1-shot, 20-way 5-shot]
  rows:
    tbn: [99.7±0.2, 99.8±0.2, 97.7±0.2, 98.8±0.1]
    tbn query_mode=example: [94.9±0.2, 95.1±0.3, 92.9±0.2, 95.9±0.2]
    tbn query_mode=class: [94.3±0.3, 94.8±0.1, 91.8±0.3, 95.1±0.4]
    none: [95.6±0.7, 96.5±0.1, 93.1±0.3, 96.3±0.2]
    cbn: [94.3±0.3, 95.7±0.0, 92.7±0.2, 95.2±0.3]
    metabn: [96.7±0.3, 98.1±0.3, 95.8±0.2, 97.1±0.2]
    tasknorm_l: [97.9±0.3, 99.2±0.2, 96.1±0.2, 98.0±0.2]
    tasknorm_i: [98.3±0.2, 99.5±0.2, 96.7±0.2, 98.1±0.1]
    MetaNorm: [99.8±0.1, 99.9±0.1, 97.9±0.2, 98.8±0.2]
- source: the MetaNorm paper's Tables 2 and 11
  dataset: miniimagenet
  algorithm: protonet
  image_size: 84
  split_rule: as given
  queries: 15
  columns: [5-way 1-shot, 5-way 5-shot]
  rows:
    tbn: [45.9±0.6, 65.5±0.9]
    tbn query_mode=example: [43.9±1.9, 60.1±0.8]
    tbn query_mode=class: [43.1±1.8, 59.8±0.8]
    none: [44.1±0.5, 60.1±0.6]
    cbn: [47.8±0.6, 66.7±0.5]
    rn: [39.7±0.5, 63.1±0.5]
    metabn: [42.6±0.6, 64.6±0.5]
    tasknorm_l: [47.5±0.6, 65.3±0.5]
    tasknorm_i: [43.2±0.6, 63.9±0.5]
    MetaNorm train_queries=15: [47.3±0.6, 65.4±0.5]
    MetaNorm train_queries=25: [48.1±0.6, 65.9±0.9]
    MetaNorm kl_weight=0 train_queries=25: [40.1±1.6, 58.7±0.8]
- source: the MetaNorm paper's Tables 1, 2 and 17, whose baselines are the best of 10 inner steps on test data
  dataset: miniimagenet
  algorithm: maml
  image_size: 84
  split_rule: as given
  columns: [5-way 1-shot, 5-way 5-shot]
  rows:
    tbn: [45.5±1.8, 59.7±0.9]
    tbn query_mode=example: [26.9±1.5, 30.3±0.7]
    tbn query_mode=class: [26.9±1.5, 27.2±0.6]
    none: [34.7±1.5, 51.3±0.8]
    cbn: [20.1±0.0, 20.2±0.2]
    rn: [40.7±1.7, 57.6±0.9]
    metabn: [41.6±1.6, 58.6±0.9]
    tasknorm_l: [42.0±1.7, 58.1±0.9]
    tasknorm_i: [42.4±1.7, 58.7±0.9]
    MetaNorm train_queries=15: [44.7±1.5, 59.6±0.8]
    MetaNorm train_queries=25: [46.8±1.6, 60.1±0.8]
    MetaNorm kl_weight=0 train_queries=25: [34.3±1.5, 50.7±0.8]
    MetaNorm hidden=64 train_queries=25: [44.3±1.5, 58.1±0.8]
    MetaNorm hidden=256 train_queries=25: [46.2±1.6, 59.8±0.8]
    MetaNorm hidden=512 train_queries=25: [45.9±1.5, 59.5±0.9]
    MetaNorm hidden=1024 train_queries=25: [44.9±1.5, 58.7±0.8]
- source: the MetaNorm paper's Tables 2 and 11
  dataset: miniimagenet
  algorithm: versa
  image_size: 84
  split_rule: as given
  columns: [5-way 1-shot, 5-way 5-shot]
  rows:
    tbn: [53.4±1.8, 67.3±0.9]
    tbn query_mode=example: [44.1±1.7, 60.3±0.7]
    tbn query_mode=class: [43.8±1.8, 59.7±0.6]
    none: [48.1±1.5, 63.8±0.6]
    cbn: [45.7±1.4, 60.7±0.8]
    metabn: [50.1±1.7, 65.8±0.9]
    tasknorm_l: [52.1±1.6, 66.1±0.7]
    tasknorm_i: [52.9±1.7, 66.5±0.8]
    MetaNorm train_queries=15: [52.7±1.6, 67.5±0.8]
    MetaNorm train_queries=25: [53.7±1.6, 68.1±0.8]
    MetaNorm kl_weight=0 train_queries=25: [48.7±1.6, 64.3±0.8]
- source: the MetaNorm paper's Tables 1 and 4
  dataset: pacs
  also_allows: [scope=example]
  algorithm: domain_generalization
  image_size: 224
  images: [1670, 2048, 2344, 3929]
  columns: [photo, art_painting, cartoon, sketch]
  rows:
    cbn: [95.87, 78.47, 70.41, 70.68]
    dsbn: [95.51, 78.61, 66.17, 70.15]
    sn: [93.47, 82.50, 76.80, 80.77]
    dson: [95.87, 84.67, 77.65, 82.23]
    MetaNorm kl_target=meta_target: [95.78, 85.17, 78.15, 82.91]
    MetaNorm: [95.99, 85.01, 78.63, 83.17]
    MetaNorm kl_weight=0: [88.96, 71.25, 65.37, 69.28]
- source: the MetaNorm paper's Tables 4 and 12
  dataset: officehome
  also_allows: [scope=example]
  algorithm: domain_generalization
  image_size: 224
  images: [2427, 4365, 4439, 4357]
  columns: [art, clipart, product, real_world]
  rows:
    cbn: [58.71, 44.20, 71.75, 73.19]
    dsbn: [59.04, 45.02, 72.67, 71.98]
    sn: [54.10, 44.97, 64.54, 71.40]
    dson: [59.37, 45.70, 71.84, 74.68]
    MetaNorm kl_target=meta_target: [59.35, 46.12, 72.77, 75.08]
    MetaNorm: [59.77, 45.98, 73.13, 75.29]
    MetaNorm kl_weight=0: [51.25, 39.27, 69.75, 68.19]
- source: the MetaNorm paper's Table 5
  dataset: domainnet
  also_allows: [scope=example]
  algorithm: maml
  image_size: 84
  split_rule: the printed classes
  target: painting
  columns: [5-way 1-shot, 5-way 5-shot]
  rows:
    tbn: [28.7±1.8, 49.3±0.8]
    none: [23.5±1.7, 45.4±0.7]
    cbn: [20.0±0.0, 20.1±0.2]
    metabn: [24.7±1.6, 46.1±0.8]
    tasknorm_l: [26.9±1.7, 47.4±0.8]
    tasknorm_i: [27.5±1.6, 48.8±0.6]
    MetaNorm: [32.7±1.7, 51.9±0.9]
- source: the MetaNorm paper's Table 5
  dataset: domainnet
  also_allows: [scope=example]
  algorithm: protonet
  image_size: 84
  split_rule: the printed classes
  target: painting
  queries: 15
  columns: [5-way 1-shot, 5-way 5-shot]
  rows:
    tbn: [27.9±1.8, 47.1±0.8]
    none: [23.8±1.8, 45.9±0.7]
    cbn: [28.4±1.8, 47.9±0.7]
    metabn: [25.1±1.8, 46.1±0.8]
    tasknorm_l: [29.5±1.6, 48.3±0.8]
    tasknorm_i: [26.8±1.8, 46.9±0.7]
    MetaNorm: [30.7±1.8, 49.1±0.9]
