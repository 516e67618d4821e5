actions:
- alpha_target: 0.7
  blueprint: conv_light
  op: GERMINATE
  slot: late
  step: 0
  style: GATED_GATE
  tempo: 3
- blueprint: attention
  op: GERMINATE
  slot: mid
  step: 1
  style: LINEAR_MULTIPLY
  tempo: 8
- blueprint: norm
  op: GERMINATE
  slot: early
  step: 2
  tempo: 3
