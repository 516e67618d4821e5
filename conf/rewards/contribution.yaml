family: contribution
measure: loss
