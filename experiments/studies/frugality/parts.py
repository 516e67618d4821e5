"""The study's own parts: a reward that charges for size, and a feature that shows the bill."""

import esper


def added_share(metrics):
    return metrics.params / metrics.host_params - 1


@esper.register_reward("priced")
def priced(host, twin, price=0.0):
    """The lead in accuracy, less `price` points for each host's worth of added parameters."""
    return host.val_quality - twin.val_quality - price * added_share(host)


@esper.register_feature("share_of_host", per_slot=True)
def share_of_host(signals, report):
    return report.metrics.seed_param_count / signals.metrics.host_params
