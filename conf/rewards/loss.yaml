family: loss
