"""A model that version 0.2.0 pickled names these classes and functions, by their paths then."""

import pickle

import pytest

NAMED = {
    "blending": "SampleGate",
    "cnn_blueprints": "BatchNorm ConvResidual Depthwise GridDense SampleNorm SqueezeExcite",
    "grown": "GrownModel _rename_first_format",
    "hosts": "CNNHost ConvBlock TransformerBlock TransformerHost",
    "layers": "Attention Residual SightedResidual",
    "loading": "_take_seeds",
    "map_blueprints": "ChannelNorm SequenceConv SqueezeExcite",
    "ownership": "Seeds _register",
    "seed": "Seed",
}


@pytest.mark.parametrize("module", NAMED)
def test_what_an_old_pickle_names_is_found(module):
    for name in NAMED[module].split():
        found = pickle.loads(f"cesper.kasmina.{module}\n{name}\n.".encode())
        assert found.__name__ == name.replace("Sighted", "Mixing")
