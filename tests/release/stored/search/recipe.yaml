format: 1
actions:
- {step: 0, op: GERMINATE, slot: mid, blueprint: conv_light, style: GATED_GATE, tempo: 3, alpha_target: 0.5}
- {step: 1, op: GERMINATE, slot: late, blueprint: norm, style: SIGMOID_ADD, tempo: 5, alpha_target: 0.5}
- {step: 2, op: GERMINATE, slot: early, blueprint: conv_small, style: GATED_GATE, tempo: 5, alpha_target: 0.7}
- {step: 4, op: FOSSILIZE, slot: mid}
