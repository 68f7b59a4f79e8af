"""Moving an alias, on each kind of store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from workloads.artifacts import aliases
from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.results import ResultFolder
from workloads.errors import InputError, JobError, UnavailableError
from workloads.storage.store import Store, open_store

BY_HAND = Verdict(True, "by hand")


def result(store, name, full_weights=False):
    folder = ResultFolder(store, name, full_weights)
    store.write(f"{folder.prefix}/weights", b"")
    return folder


def move(alias, name, **kind):
    return alias.offer(result(alias.store, name, **kind), "ann", lambda present: BY_HAND)


@pytest.fixture
def bot(folder_place):
    return Alias(open_store(*folder_place), "bot")


def test_of_results_that_are_offered_together_the_best_ends_up_on_the_alias(place):
    def offer(score):
        store = open_store(*place)

        def judge(present):
            return Verdict(present is None or int(present.name[1:]) < score, "by score")

        return Alias(store, "bot").offer(result(store, f"r{score}"), "ann", judge)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(offer, [3, 5, 0, 4, 1, 2]))[1].promoted
    store = open_store(*place)
    assert store.read("aliases/bot.txt").decode() == store.url_of("lora/r5")
    previous = Alias(store, "bot").target().previous
    assert list(previous) == sorted(previous, reverse=True)


def test_a_pointer_that_is_written_late_does_not_undo_a_later_move(bot, monkeypatch):
    write = Store.write

    def let_another_move_overtake(store, key, content):
        if key == "aliases/bot.txt":
            monkeypatch.setattr(Store, "write", write)
            move(bot, "second")
        write(store, key, content)

    monkeypatch.setattr(Store, "write", let_another_move_overtake)
    move(bot, "first")
    assert (bot.result().name, bot.target().previous) == ("second", (bot.store.url_of("lora/first"),))


def test_a_move_that_was_interrupted_is_completed_by_the_next_attempt(bot, monkeypatch):
    def fail(*_):
        raise UnavailableError("the store went away")

    move(bot, "first")
    second = result(bot.store, "second")
    with monkeypatch.context() as broken, pytest.raises(UnavailableError):
        broken.setattr(Store, "write", fail)
        bot.offer(second, "ann", lambda present: BY_HAND)
    assert bot.result().name == "first"
    assert move(bot, "second").promoted and bot.result().name == "second"
    assert bot.roll_back("bo", lambda _: None).name == "first"


def test_each_rollback_goes_one_further_back_and_only_to_a_result_that_verifies(bot):
    def refuse(_):
        raise JobError("damaged")

    for name in ("first", "second", "third"):
        move(bot, name)
    with pytest.raises(JobError):
        bot.roll_back("bo", refuse)
    assert bot.result().name == "third"
    assert [bot.roll_back("bo", lambda _: None).name for _ in range(2)] == ["second", "first"]
    assert (bot.result().name, bot.target().by, bot.target().why) == ("first", "bo", "rolled back from second")
    with pytest.raises(InputError, match="promote NAME --alias bot"):
        bot.roll_back("bo", lambda _: None)


def test_a_pointer_that_a_person_wrote_counts_and_can_be_rolled_back(bot):
    move(bot, "first")
    bot.store.write("aliases/bot.txt", "\ufeff/old/store/models/edited/\r\n".encode())
    assert (bot.target().name, bot.target().full_weights, bot.target().by) == ("edited", True, "")
    assert bot.roll_back("bo", lambda _: None).name == "first"


def test_latest_is_two_aliases_and_a_mistyped_name_gets_a_suggestion(bot):
    store = bot.store
    move(bot, "named")
    move(Alias(store, "latest", full_weights=True), "whole", full_weights=True)
    assert aliases.resolve(store, "latest") == ResultFolder(store, "whole", full_weights=True)
    move(Alias(store, "latest"), "adapter")
    assert [alias.result().name for alias in aliases.all_in(store)] == ["adapter", "whole", "named"]
    assert (aliases.resolve(store, "@latest").name, aliases.resolve(store, "@bot").name) == ("adapter", "named")
    with pytest.raises(InputError, match="bot"):
        aliases.resolve(store, "@bott")
    with pytest.raises(InputError, match="is no alias"):
        aliases.resolve(store, "@../lora/latest")


def test_of_the_two_latest_aliases_a_rollback_takes_the_one_that_moved_last(tmp_path):
    store = open_store(str(tmp_path))
    for full_weights in (False, True, False):
        result = ResultFolder(store, f"job-{len(store.list('aliases'))}", full_weights)
        Alias(store, "latest", full_weights).offer(result, "ann", lambda present: Verdict(True, ""))
        assert aliases.last_moved(store, "latest").full_weights == full_weights


def test_a_store_with_no_latest_result_names_its_aliases(bot):
    move(bot, "first")
    with pytest.raises(InputError, match="Name one of its aliases: @bot"):
        aliases.resolve(bot.store, "latest")
