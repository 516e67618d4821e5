family: gain
measure: loss
