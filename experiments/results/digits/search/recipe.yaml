format: 1
actions:
- {step: 0, op: GERMINATE, slot: mid, blueprint: grid_dense, style: LINEAR_ADD, tempo: 8, alpha_target: 1.0}
- {step: 9, op: FOSSILIZE, slot: mid}
