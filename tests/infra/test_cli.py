import json
import subprocess
import sys

from infra.__main__ import main
from tests.infra.platforms import A100, EIGHT_GPUS, EXAMPLES, ROOT, aks, write


def test_plan_shows_pools_quotas_and_dated_costs(capsys):
    assert main(["plan", str(EXAMPLES / "aks-sample.yaml")]) == 0
    printed = capsys.readouterr().out
    assert "8 x A100 80 GiB" in printed
    assert ["team-b", "a100", "4"] in [line.split()[:3] for line in printed.splitlines()]
    assert f"${2 * 0.192:.2f} idle, and ${2 * 0.192 + 2 * 0.384 + 32.77:.2f} at full load" in printed
    assert "list prices of 2026-06-18" in printed


def test_cost_is_unknown_and_not_too_low_where_a_size_has_no_price(tmp_path, capsys):
    main(
        ["plan", str(write(tmp_path, aks(pools=[A100 | {"size": "Standard_ND96_v9", "shape": EIGHT_GPUS}]))), "--json"]
    )
    assert json.loads(capsys.readouterr().out)["cost_per_hour"] == {"idle": 0.38, "full": None}


def test_bad_input_is_a_message_and_status_2(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "none.yaml")]) == 2
    assert capsys.readouterr().err.startswith("error: cannot read")
    assert main(["plan", "--no-such-flag"]) == 2


def test_plan_needs_neither_pulumi_nor_an_azure_sdk():
    code = "import sys; from infra.__main__ import main; main(['plan']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).splitlines()[-1].split()
    assert not {"pulumi", "pyhelm3", "azure.mgmt.compute", "kubernetes"} & set(modules)
