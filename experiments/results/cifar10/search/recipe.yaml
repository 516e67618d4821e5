format: 1
actions:
- {step: 1, op: GERMINATE, slot: late, blueprint: grid_dense, style: LINEAR_ADD, tempo: 3, alpha_target: 0.5}
- {step: 2, op: GERMINATE, slot: early, blueprint: conv_small, style: GATED_GATE, tempo: 3, alpha_target: 1.0}
- {step: 5, op: FOSSILIZE, slot: late}
- {step: 6, op: FOSSILIZE, slot: early}
