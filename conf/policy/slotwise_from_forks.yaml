# The policy is first fitted to what single seeds gained, in episodes that were forked.
name: slotwise
warm_start: forks
warm_start_rounds: 54
regression_hosts: 112
