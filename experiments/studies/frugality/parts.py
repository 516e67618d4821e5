"""This module registers a reward that charges for size, and a feature that shows a seed's size."""

import esper


def added_share(metrics):
    """Return the added parameters as a fraction of the host's own."""
    return metrics.params / metrics.host_params - 1


@esper.register_reward("priced")
def priced(host, twin, price=0.0):
    """Return the lead in accuracy, less `price` points times the share of added parameters."""
    return host.val_quality - twin.val_quality - price * added_share(host)


@esper.register_feature("share_of_host", per_slot=True)
def share_of_host(signals, report):
    """Return a seed's parameters as a fraction of the host's."""
    return report.metrics.seed_param_count / signals.metrics.host_params
