# The policy is first fitted to the gains of single seeds, measured by forking episodes.
name: slotwise
warm_start: forks
warm_start_rounds: 54
regression_hosts: 112
