# This recipe grows about what learned policies do. No seed is fossilized, so each step ablates all.
actions:
  - {step: 0, op: GERMINATE, slot: late, blueprint: conv_heavy, tempo: 3}
  - {step: 1, op: GERMINATE, slot: mid, blueprint: conv_light, tempo: 3}
  - {step: 2, op: GERMINATE, slot: early, blueprint: norm, tempo: 3}
