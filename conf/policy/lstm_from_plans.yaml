# She first clones, on each host, the simple plan that does best on hosts like it.
name: lstm
warm_start: plans
warm_start_rounds: 14
