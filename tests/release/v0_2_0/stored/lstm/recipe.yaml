format: 1
actions:
- {step: 0, op: GERMINATE, slot: mid, blueprint: conv_light, style: SIGMOID_ADD, tempo: 8, alpha_target: 1.0}
- {step: 1, op: GERMINATE, slot: late, blueprint: conv_heavy, style: GATED_GATE, tempo: 3, alpha_target: 1.0}
- {step: 3, op: GERMINATE, slot: early, blueprint: bottleneck, style: GATED_GATE, tempo: 5, alpha_target: 0.7}
- {step: 4, op: PRUNE, slot: mid, alpha_speed: 8, alpha_curve: sigmoid}
- {step: 5, op: PRUNE, slot: late, alpha_speed: 5, alpha_curve: cosine}
