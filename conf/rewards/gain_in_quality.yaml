# Reward accuracy: on a host that is big enough, a seed can lower the loss without raising that.
family: gain
measure: quality
