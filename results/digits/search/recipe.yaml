format: 1
actions:
- {step: 0, op: GERMINATE, slot: late, blueprint: conv_small, style: SIGMOID_ADD, tempo: 8, alpha_target: 1.0}
- {step: 1, op: GERMINATE, slot: mid, blueprint: conv_heavy, style: LINEAR_ADD, tempo: 3, alpha_target: 1.0}
- {step: 2, op: GERMINATE, slot: early, blueprint: depthwise, style: SIGMOID_ADD, tempo: 5, alpha_target: 0.7}
- {step: 5, op: FOSSILIZE, slot: mid}
- {step: 8, op: FOSSILIZE, slot: early}
- {step: 9, op: FOSSILIZE, slot: late}
