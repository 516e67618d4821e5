# Rewards accuracy, because on a large enough host a seed can lower the loss and not the error rate.
family: gain
measure: quality
