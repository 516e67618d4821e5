family: loss
measure: loss
