rounds: 1
envs: 2
episode_length: 4
ppo_epochs: 8
memory_size: 4
entropy_anneal_rounds: 0
seed: 1
group_size: 4
unseen_rate: null
share_seed_weights: true
vary_hosts: true
slots:
- early
- mid
- late
max_seeds: null
advance: auto
gates: permissive
use_telemetry: true
gradient_telemetry_stride: 16
rent_weight: 0.5
dual_ab: null
task:
  dataset: digits
  data_dir: null
  path: null
  train: null
  val: null
  test: null
  labels: null
  label: null
  regression: null
  categorical: null
  drop: null
  name: null
  host:
    width: null
    depth: null
    channels:
    - 32
    - 16
    - 16
    kernels:
    - 3
    - 1
    - 1
    pools:
    - 2
    - 1
    - 2
    norm: true
    heads: 2
    mlp_ratio: 4
    _target_: esper.default_host
    kwargs: {}
    slots: null
  batch_size: 32
  batches_per_step: 12
  val_size: 360
  step_val_size: 120
  image_size: null
  flip: false
  shift: 0
  vocab_size: 512
  context: 32
  optimizer: sgd
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.001
  kwargs: {}
policy:
  name: lstm
  recipe: null
  init_from: null
  warm_start: plans
  warm_start_rounds: 1
  kwargs: {}
  heuristic:
    blueprints: null
    tempo: 3
    stable_threshold: 0.3
    stable_steps: 1
    plateau_threshold: 10.0
    plateau_steps: 1
    last_germination: 0.5
    min_contribution: -10.0
    trend_decay: 0.5
    ransomware_margin: 10.0
    embargo_steps: 5
    penalty_decay: 0.9
    penalty_limit: 0.3
  network:
    _target_: esper.ActorCritic
    kwargs: {}
  forks: null
rewards:
  family: gain
  mode: shaped
  measure: quality
  loss_scale: null
  upkeep: 0.002
  stage_potential: 0.1
  max_fall: 10.0
  rollback_charge: 5.0
  kwargs: {}
hardware:
  backend: cpu
  workers: 1
  devices: null
  address: null
  amp: false
  amp_dtype: auto
  compile: false
  hang_seconds: 900.0
  kernels: auto
  deterministic: true
ppo:
  lr: 0.0002
  bias_lr: null
  momentum: 0.9
  clip_ratio: 0.3
  value_clip: 1.0
  value_coef: 0.05
  gamma: 1.0
  gae_lambda: 0.98
  target_kl: 0.08
  max_ratio: null
  max_grad_norm: 0.5
  entropy_coef: 0.005
  entropy_coef_end: 0.0
  entropy_floor: 0.0
  detail_entropy: 1.0
  race_episodes: 72
telemetry:
  level: NORMAL
  anomaly_level: DEBUG
  anomaly_rounds: 3
trainer:
  _target_: esper.Trainer
  kwargs: {}
budget: compute
budget_range: null
learner:
  name: ppo
  kwargs: {}
features:
  names: []
  kwargs: {}
blueprints:
  kwargs: {}
callbacks:
  names: []
  kwargs: {}
logger: null
required_plugins: []
