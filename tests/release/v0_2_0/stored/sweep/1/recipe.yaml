format: 1
actions:
- {step: 1, op: GERMINATE, slot: early, blueprint: conv_light, style: SIGMOID_ADD, tempo: 3, alpha_target: 1.0}
- {step: 2, op: GERMINATE, slot: late, blueprint: conv_heavy, style: SIGMOID_ADD, tempo: 3, alpha_target: 1.0}
- {step: 3, op: GERMINATE, slot: mid, blueprint: attention, style: SIGMOID_ADD, tempo: 3, alpha_target: 1.0}
- {step: 5, op: FOSSILIZE, slot: early}
