# On a host that is big enough, a seed can lower the loss and add nothing to the accuracy.
family: gain
measure: quality
