format: 1
actions:
- {step: 0, op: GERMINATE, slot: late, blueprint: attention, style: LINEAR_ADD, tempo: 3, alpha_target: 1.0}
- {step: 4, op: FOSSILIZE, slot: late}
