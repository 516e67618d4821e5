import pickle
import sys

import pytest
import torch

from esper import ConfigError
from esper.workers.shipping import ship


def test_large_tensors_travel_apart_once_and_are_not_copied_when_opened():
    data, odd = torch.rand(100, 100), torch.rand(100, 100).bfloat16()
    shipment = ship({"data": data, "again": data, "odd": odd, "turned": data.T, "few": data[0, :2]})
    opened = shipment.open()
    assert len(shipment.arrays) == 2 and opened["data"].data_ptr() == shipment.arrays[0].ctypes.data
    assert torch.equal(opened["again"], data) and torch.equal(opened["turned"], data.T)
    assert torch.equal(opened["odd"], odd) and torch.equal(opened["few"], data[0, :2])


def test_so_do_arrays_such_as_tokens():
    tokens = torch.arange(10_000).numpy()
    assert ship([tokens]).open()[0] is tokens


def test_a_plugin_is_found_where_the_sender_had_it_or_else_is_named(tmp_path, monkeypatch):
    (tmp_path / "far_plugin.py").write_text("def blueprint(width):\n    return width")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    sent = pickle.dumps(ship(__import__("far_plugin").blueprint))
    sys.path.pop()
    del sys.modules["far_plugin"]
    assert pickle.loads(sent).open()(3) == 3
    del sys.modules["far_plugin"]
    (tmp_path / "far_plugin.py").unlink()
    with pytest.raises(ConfigError, match="cannot import your code: No module named 'far_plugin'"):
        pickle.loads(sent).open()
