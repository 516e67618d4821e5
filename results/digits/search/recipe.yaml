format: 1
actions:
- {step: 0, op: GERMINATE, slot: late, blueprint: conv_light, style: LINEAR_ADD, tempo: 5, alpha_target: 1.0}
- {step: 4, op: GERMINATE, slot: mid, blueprint: conv_heavy, style: SIGMOID_ADD, tempo: 3, alpha_target: 0.5}
- {step: 5, op: GERMINATE, slot: early, blueprint: conv_light, style: LINEAR_ADD, tempo: 5, alpha_target: 1.0}
- {step: 6, op: FOSSILIZE, slot: late}
- {step: 8, op: FOSSILIZE, slot: mid}
- {step: 11, op: FOSSILIZE, slot: early}
