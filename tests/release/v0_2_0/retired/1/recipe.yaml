format: 1
actions:
- {step: 0, op: GERMINATE, slot: mid, blueprint: attention, style: LINEAR_MULTIPLY, tempo: 5, alpha_target: 1.0}
- {step: 1, op: GERMINATE, slot: late, blueprint: norm, style: GATED_GATE, tempo: 8, alpha_target: 0.5}
- {step: 2, op: GERMINATE, slot: early, blueprint: grid_dense, style: SIGMOID_ADD, tempo: 8, alpha_target: 0.7}
