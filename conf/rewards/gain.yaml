family: gain
