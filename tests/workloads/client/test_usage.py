"""`usage` over a store in a folder. What a platform's controller writes is read in tests/workloads/controller/."""

import csv
import io
import json
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from workloads.artifacts.documents import now
from workloads.artifacts.usage import Booking, Holder, Share, UsageFolder
from workloads.client import Client
from workloads.client import usage as report
from workloads.client.usage import IdleTime, UsageRow, idle_time, summed
from workloads.config import record
from workloads.llm_training.cli import main
from workloads.storage.store import open_store

STORED = Path(__file__).parents[2] / "formats/2/usage"
MIDNIGHT = datetime(2026, 3, 1, tzinfo=UTC)


def booking(start, end, gpus=4, price=16.0, pool="a100", **holder):
    return Booking(
        holder=Holder(**{"name": "sql", "team": "search", "owner": "ann"} | holder),
        shares=[Share(pool=pool, gpus=gpus, price=price)],
        start=MIDNIGHT + timedelta(hours=start),
        end=MIDNIGHT + timedelta(hours=end),
    )


@pytest.fixture
def usage(tmp_path, monkeypatch, capsys):
    """Gives what the verb prints to standard output and error, over a store that holds some bookings."""
    monkeypatch.chdir(tmp_path)

    def run(bookings, *arguments, status=0):
        folder = UsageFolder(open_store(str(tmp_path / "usage/jobs/ray")))
        folder.save({str(number): each for number, each in enumerate(bookings)}, {})
        assert main(["usage", *arguments]) == status
        return capsys.readouterr()

    return run


def test_a_stored_usage_store_opens_and_idle_time_is_apart(tmp_path):
    found = Client(platform=tmp_path).usage(since=date(2026, 3, 1), by="job", store=str(STORED))
    assert found.rows == [
        UsageRow(team="search", user="ann@example.com", job="sql", kind="job", gpu_hours=8, dollars=33)
    ]
    # The job was admitted half an hour before its node was up, and the node stayed half an hour longer.
    assert found.idle == [IdleTime("a100", gpu_hours=4 * 1.5 + 8 * 0.5, dollars=40)]
    assert "nothing since 2026-03-01 12:00" in found.notes[0]


@pytest.mark.parametrize(("since", "gpu_hours"), [("2026-02-28", 4 * 30), ("2026-03-01", 4 * 26), ("2026-03-02", 8)])
def test_a_booking_counts_from_the_first_midnight_on(usage, since, gpu_hours):
    printed = json.loads(usage([booking(-4, 26)], "usage", "--since", since, "--json").out)
    assert (printed["since"], [row["gpu_hours"] for row in printed["rows"]]) == (since, [gpu_hours])


@pytest.mark.parametrize(
    ("arguments", "since", "gpu_hours"),
    [
        (["--until=2026-02-28"], "2026-02-01", 4 * 4),
        (["--until=2026-03-01"], "2026-03-01", 4 * 24),
        (["--since=2026-02-01", "--until=2026-03-01"], "2026-02-01", 4 * 28),
    ],
)
def test_until_counts_its_whole_day_and_alone_gives_its_month(usage, arguments, since, gpu_hours):
    printed = json.loads(usage([booking(-4, 26)], "usage", *arguments, "--json").out)
    assert (printed["since"], printed["until"]) == (since, arguments[-1].removeprefix("--until="))
    assert [row["gpu_hours"] for row in printed["rows"]] == [gpu_hours]


def test_a_pool_that_gains_a_price_shows_what_the_budget_counts_and_what_it_leaves_out(usage):
    bookings = [booking(0, 1, price=None), booking(1, 3), booking(0, 1, team="vision")]
    search, _ = summed(bookings, "team", {})
    assert (search.gpu_hours, search.dollars, search.unpriced_gpu_hours) == (12, 32, 4)
    assert [
        " ".join(line.split()) for line in usage(bookings, "usage", "--until=2026-03-31").out.splitlines()[2:5]
    ] == [
        "search 12.00 at least $32.00",
        "vision 4.00 $16.00",
        "TOTAL 16.00 at least $48.00",
    ]


def test_the_price_of_rays_head_does_not_pass_for_that_of_unpriced_gpus():
    both = booking(0, 1, price=None)
    both.shares.append(Share(pool="heads", gpus=0, price=0.1))
    assert [row.dollars for row in summed([both], "team", {})] == [None]


def test_an_outage_is_noted_for_its_namespace_and_only_in_a_report_that_it_touches(tmp_path):
    folders = {name: UsageFolder(open_store(str(tmp_path / name))) for name in ("ray", "ray-search", "ray-removed")}
    for name, folder in folders.items():
        folder.mark_seen(now() if name == "ray" else MIDNIGHT)
    readable = report._Readable(folders, watched=["ray", "ray-search"])
    assert list(report._outages(readable, now().date())) == [
        "The controller has recorded nothing of namespace ray-search since 2026-03-01 00:00 UTC."
    ]
    assert list(report._outages(readable, date(2026, 2, 28))) == []


@pytest.mark.parametrize("own", [0, 1], ids=["an administrator", "a member of both"])
def test_nobody_has_to_choose_among_their_teams(tmp_path, monkeypatch, capsys, own):
    monkeypatch.chdir(tmp_path)
    shared = record.Record(name="lab", context="lab", store="s3://shared/", queues=[])
    teams = [{"namespace": f"ray-{name}", "queues": [name], "shared_namespace": "ray"} for name in ("search", "vision")]
    first, *others = [shared, *(shared.model_copy(update=team) for team in teams)][own:]
    record.save(first.model_copy(update={"others": others}))
    readable = report._Readable({}, budgets={"search": 1, "vision": 2})
    monkeypatch.setattr(report, "_as_administrator", lambda *_: readable)
    assert main(["usage", "--json"]) == 0
    assert [row["team"] for row in json.loads(capsys.readouterr().out)["rows"]] == ["search", "vision"]


def test_a_booking_that_turns_out_shorter_leaves_the_next_day(tmp_path):
    store, longer = open_store(str(tmp_path)), booking(20, 25)
    UsageFolder(store).save({"id": longer}, {})
    UsageFolder(store).save({"id": booking(20, 23)}, {"id": longer.end})
    assert UsageFolder(store).since(MIDNIGHT.date()) == [booking(20, 23)]


def test_rows_are_by_team_user_or_job_with_the_dearest_first_and_no_cost_where_there_is_no_price():
    bookings = [
        booking(0, 1),
        booking(2, 3),
        booking(0, 4, name="bot", kind="endpoint", owner="bo"),
        booking(0, 9, price=None, pool="own", team="vision", owner="cy"),
    ]

    def rows(by, **budgets):
        return [(row.team, row.user, row.job, row.dollars, row.budget) for row in summed(bookings, by, budgets)]

    assert rows("team", search=100, quiet=5) == [
        ("search", None, None, 96, 100),
        ("vision", None, None, None, None),
        ("quiet", None, None, 0, 5),
    ]
    assert [row[1::2] for row in rows("user")] == [("bo", 64), ("ann", 32), ("cy", None)]
    assert [row[:3] for row in rows("job")] == [
        ("search", "bo", "bot"),
        ("search", "ann", "sql"),
        ("vision", "cy", "sql"),
    ]


def test_idle_time_is_never_negative_and_follows_each_nodes_own_price():
    nodes = [booking(0, 2, 8, 32.0), booking(2, 3, 8, 8.0)]
    assert idle_time(nodes, [booking(-5, 1, 16)]) == [IdleTime("a100", 16, 40)]


@pytest.mark.parametrize("owner", ['=HYPERLINK("x")', "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1", 'Zoë, "Z";=1\n2'])
def test_users_text_stays_text_in_a_spreadsheet(usage, owner):
    printed = usage([booking(0, 1, owner=owner)], "usage", "--since=2026-03-01", "--by=user", "--csv").out
    (row,) = csv.DictReader(io.StringIO(printed))
    assert not row["user"].lstrip().startswith(("=", "+", "-", "@"))
    assert row["user"].removeprefix("'") == owner.replace("\r", "\\r")
    assert (row["type"], float(row["gpu_hours"]), float(row["dollars"])) == ("admitted", 4, 16)


def test_the_table_shows_idle_time_under_the_rows_and_obeys_no_text(usage):
    printed = usage([], str(STORED), "--since=2026-03-01").out
    assert [line.split() for line in printed.splitlines()[2:6:3]] == [
        ["search", "8.00", "$33.00"],
        ["a100", "10.00", "$40.00"],
    ]
    odd = usage([booking(0, 1, owner="[red]\x1b[2J")], "usage", "--since=2026-03-01", "--by=user").out
    assert "[red]\\x1b[2J" in odd


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["usage", "--since", "March"], "Give a day"),
        (["usage", "--since", "9999-01-01"], "has not begun"),
        (["usage", "--until", "2026-02-30"], '--until is "2026-02-30"'),
        (["usage", "--since", "2026-03-02", "--until", "2026-03-01"], "before --since"),
        (["usage", "--csv", "--json"], "Choose one"),
        (["usage", "--by", "pool"], "team"),
        (["elsewhere"], "there is no usage in elsewhere"),
        ([], "Run `connect`"),
    ],
)
def test_a_mistake_is_named(usage, arguments, words):
    assert words in usage([booking(0, 1)], *arguments, status=2).err
