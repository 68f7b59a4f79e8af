"""What `plan` says of the cost."""

from infra.__main__ import main
from tests.infra.platforms import EIGHT_GPUS, existing, write


def test_pool_without_a_price_is_named_in_place_of_a_cost(tmp_path, capsys):
    pools = [{"name": "heads", "shape": {"cpus": 16, "memory": 64}}, {"name": "a100", "shape": EIGHT_GPUS, "price": 32}]
    pools = [pool | {"labels": {"pool": pool["name"]}} for pool in pools]
    assert main(["plan", str(write(tmp_path, existing(pools=pools)))]) == 0
    assert "For the cost of an hour at full load, give a price to: heads." in capsys.readouterr().out
