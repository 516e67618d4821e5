format: 1
actions:
- {step: 0, op: GERMINATE, slot: mid, blueprint: conv_light, style: LINEAR_MULTIPLY, tempo: 8, alpha_target: 0.5}
- {step: 1, op: GERMINATE, slot: early, blueprint: norm, style: LINEAR_ADD, tempo: 5, alpha_target: 1.0}
- {step: 2, op: GERMINATE, slot: late, blueprint: bottleneck, style: LINEAR_MULTIPLY, tempo: 3, alpha_target: 0.5}
