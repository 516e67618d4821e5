import pytest

from esper.nissa.figures import to_png
from esper.nissa.timeline import draw_timeline


@pytest.mark.parametrize("germination", [0, 20, 24])
def test_a_seeds_name_stays_inside_the_plot_and_over_its_first_step(germination):
    slot = {
        "stage": ["DORMANT"] * germination + ["TRAINING"] * (25 - germination),
        "blueprint": [None] * germination + ["conv_heavy"] * (25 - germination),
        "alpha": [0.0] * 25,
    }
    curves = {"quality": [50.0] * 25, "twin_quality": [50.0] * 25}
    figure = draw_timeline({"slots": {"late": slot}, **curves}, "title")
    to_png(figure)  # lays it out
    axes = figure.axes[0]
    (name,) = axes.texts
    left, right = name.get_window_extent().transformed(axes.transData.inverted()).intervalx
    assert 0 <= left < germination + 0.5 < right <= 25
