format: 1
actions:
- {step: 0, op: GERMINATE, slot: late, blueprint: conv_heavy, style: GATED_GATE, tempo: 3, alpha_target: 0.7}
- {step: 2, op: GERMINATE, slot: mid, blueprint: attention, style: LINEAR_MULTIPLY, tempo: 5, alpha_target: 0.7}
- {step: 4, op: FOSSILIZE, slot: late}
- {step: 8, op: FOSSILIZE, slot: mid}
