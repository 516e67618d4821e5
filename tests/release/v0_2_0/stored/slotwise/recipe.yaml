format: 1
actions:
- {step: 0, op: GERMINATE, slot: late, blueprint: grid_dense, style: LINEAR_ADD, tempo: 3, alpha_target: 1.0}
- {step: 1, op: GERMINATE, slot: mid, blueprint: norm, style: LINEAR_ADD, tempo: 3, alpha_target: 1.0}
- {step: 2, op: GERMINATE, slot: early, blueprint: norm, style: LINEAR_ADD, tempo: 3, alpha_target: 1.0}
- {step: 5, op: FOSSILIZE, slot: late}
