actions:
- blueprint: norm
  op: GERMINATE
  slot: late
  step: 0
  tempo: 3
