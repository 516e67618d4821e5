format: 1
actions:
- {step: 0, op: GERMINATE, slot: mid, blueprint: attention, style: LINEAR_MULTIPLY, tempo: 8, alpha_target: 1.0}
