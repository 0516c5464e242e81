"""The catalog changes how soon the answers come, and never what they are."""

import contextlib
import json
import os
import random
import sqlite3
import sys

import pytest

from mitmcodex.accounts.home import state_folder
from mitmcodex.catalog import catalog, growing, listing, notes, store
from mitmcodex.catalog.families import families_of
from mitmcodex.conversation import prices
from mitmcodex.mitm.files import flowfile
from tests.catalog.places import in_history, keep, listed, patch, turns
from tests.usage.rollout_writer import MONDAY, Rollout, limits
from tests.usage.written import NOON, figures, run, said, turn


def database():
    return state_folder() / catalog.NAME


def answers(name):
    commands = (["usage", "--by=day"], ["sessions"], ["turns", name], ["usage"], ["usage", "--since=2026-10-19T10:20Z"])
    found = []
    for command in commands:
        done = run(*command, "--json", status=None)
        found.append((done.exit_code, done.stdout, done.stderr))
    return found


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that were read."""
    names, note = [], notes.note

    def noting(file, *arguments):
        names.append(os.path.basename(file.path))  # noqa: PTH119
        return note(file, *arguments)

    monkeypatch.setattr(notes, "note", noting)
    return names


class World:
    """Codex's folder and the history, as chance changes them."""

    def __init__(self, chance):
        self.chance, self.rollouts, self.recorded, self.clock = chance, {}, [], MONDAY
        self.start()

    def work(self, rollout):
        chance = self.chance
        tokens, more = chance.randrange(2000, 9000), {"quota": limits(len(rollout.lines) // 4, MONDAY + 9000)}
        rollout.ask(f"Task {chance.random()}", after=chance.choice([5, 700]))
        rollout.run(patch(f"{chance.randrange(3)}.py"), tokens, chance.randrange(tokens), **more)
        if chance.random() < 0.3:
            rollout.line("compacted", {"replacement_history": [said("user", "So far")]})
        self.rollouts[keep(rollout)] = rollout

    def pick(self):
        return self.chance.choice(sorted(self.rollouts))

    def start(self, **session):
        self.clock += 1000
        self.work(Rollout(self.clock, **session))

    def grow(self):
        self.work(self.rollouts[self.pick()])

    def fork(self):
        self.clock += 1000
        parent = self.rollouts[self.pick()]
        self.work(Rollout(self.clock, has_prompt_ids=False, forked_from_id=parent.id).copy(parent, 0.5))

    def carry_on(self):
        self.start(history_base={"thread_id": self.rollouts[self.pick()].id, "end_ordinal_exclusive": 99})

    def record(self):
        rollout, number = self.rollouts[self.pick()], len(self.recorded) + 1
        counts = rollout.info["last_token_usage"]
        more = {"thread": rollout.id, "at": rollout.at - NOON, "out": 100} | (
            {"extends": number - 1} if self.recorded else {}
        )
        self.recorded.append(turn(number, counts["input_tokens"], counts["cached_input_tokens"], **more))
        in_history("11110001", *self.recorded)

    def rewrite(self):
        """With the same size and time, as a restored backup may have."""
        before = (path := self.pick()).stat()
        path.write_bytes(path.read_bytes().replace(b'"output_tokens": 100', b'"output_tokens": 777', 2))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def cut(self):
        path = self.pick()
        path.write_bytes(path.read_bytes()[: -self.chance.randrange(1, 400)])

    def delete(self):
        if len(self.rollouts) > 1:
            (path := self.pick()).unlink()
            del self.rollouts[path]

    def damage_catalog(self):
        data = bytearray(database().read_bytes())
        for _ in range(self.chance.choice([1, 30, 3000])):
            data[self.chance.randrange(len(data))] = self.chance.randrange(256)
        database().write_bytes(data[: self.chance.choice([None, None, len(data) // 2])])


@pytest.mark.parametrize("seed", range(6))
def test_the_answers_are_the_same_whatever_has_happened_to_the_files_and_the_catalog(seed, monkeypatch):
    monkeypatch.setattr(growing, "LARGE", 0)
    world = World(chance := random.Random(seed))
    changes = [
        "start",
        "grow",
        "grow",
        "grow",
        "fork",
        "carry_on",
        "record",
        "record",
        "record",
        "rewrite",
        "cut",
        "delete",
    ]
    answers("last")
    for change in chance.sample([*changes, "damage_catalog", "damage_catalog"], 14):
        getattr(world, change)()
        name = chance.choice(["last", world.rollouts[world.pick()].id])
        with monkeypatch.context() as patched:
            patched.setattr(catalog, "NAME", "history")  # a folder, or else a name that cannot be a catalog's
            (state_folder() / "history").mkdir(parents=True, exist_ok=True)
            without = answers(name)
        assert answers(name) == without, change
        assert answers(name) == without, change


def test_only_what_changed_is_read_and_a_name_waits_for_no_other_file(reads):
    first, second = (Rollout(MONDAY + start).ask().answer(100) for start in (0, 60))
    paths = keep(first), keep(second)
    assert (len(turns(first.id[-8:])), reads) == (1, [paths[0].name])
    assert (len(listed()), len(figures("--by=day")), reads) == (2, 1, [path.name for path in paths])
    keep(second.ask().answer(200))
    assert (figures("--by=day")[0]["input"], reads[2:]) == (400, [paths[1].name])
    assert (figures() == figures(), len(listed()), len(reads)) == (True, 2, 5)  # once more each, for the rankings


def sample(make):
    """A rollout with all that a reader must remember from line to line."""
    rollout = Rollout().ask("First").answer(1000, quota=limits(1, MONDAY + 900) | {"plan_type": "plus"})
    rollout.event("thread_settings_applied", thread_settings={"service_tier": "fast"})
    rollout.ask(model="gpt-5.5").repeat(limits(2, MONDAY + 900)).run(patch("a.py"), 2000, record=make == "records")
    rollout.ask().item(said("assistant", "Cut off")).event("turn_aborted")
    return rollout.ask().run(patch("b.py"), 3000, record=make == "records").repeat().answer(4000, 3000).answer(5000)


@pytest.mark.parametrize("make", ["counts", "records"])
def test_a_rollout_that_grows_by_any_step_is_read_on_and_gives_the_same_facts(make, monkeypatch):
    monkeypatch.setattr(growing, "LARGE", 0)
    path, note, starts = keep(sample(make)), notes.note, []
    monkeypatch.setattr(notes, "note", lambda *passed: starts.append(passed[5:] and passed[5].turns) or note(*passed))
    whole = path.read_bytes()
    for size in [*range(100, len(whole), 170), len(whole)]:
        path.write_bytes(whole[:size])
        [file] = listing.own_files()
        with catalog.Catalog.of([file], None) as opened:
            [(_, found)] = opened.notes([file])
            facts = {each.key: opened.facts(each) for family in families_of([(file, found)]) for each in family}
        anew = note(file, None, lambda done, size: None, False)
        assert (facts, found.strands, found.warning) == (anew.facts, anew.notes.strands, anew.notes.warning), size
    assert starts[-1] >= 4


def test_a_recording_that_grew_has_only_its_active_conversation_read_again(monkeypatch):
    monkeypatch.setattr(growing, "LARGE", 0)
    lines = [turn(1, 100, thread="old"), turn(2, 2000), turn(3, 300, thread="old", extends=1), turn(4, 4000, extends=2)]
    in_history("11110001", *lines)
    listed()
    path, note, read = in_history("11110001", *lines, turn(5, 5000, extends=4)), notes.note, []
    monkeypatch.setattr(notes, "note", lambda *passed: read.append(list((noted := note(*passed)).facts)) or noted)
    grown = figures()
    assert (read, grown[0]["misses"][0]["command"]) == ([["t"]], "mitmcodex diff 11110001 4 5")
    assert grown == figures(path)


def test_an_interrupted_first_run_keeps_its_work(reads, monkeypatch):
    paths = [keep(Rollout(MONDAY + start).ask().answer(100)) for start in (0, 60)]
    note = notes.note

    def interrupted(file, *arguments):
        if file.path == str(paths[1]):
            raise KeyboardInterrupt
        return note(file, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(notes, "note", interrupted)
        run("sessions", status=1)
    assert (len(listed()), reads) == (2, [path.name for path in paths])


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
def test_it_is_private_holds_only_names_and_loses_those_with_their_file(remove):
    rollout = Rollout().ask("Rename the otters").run("ls", 100, prints="walrus").ask("And the seals").answer(200)
    path = keep(rollout)
    keep(Rollout(MONDAY + 60).ask().answer(100))
    listed()
    assert sys.platform == "win32" or database().stat().st_mode & 0o777 == 0o600
    assert [word in database().read_bytes() for word in (b"otters", b"walrus", b"seals")] == [True, False, False]
    remove(path)
    listed()
    left = b"".join(file.read_bytes() for file in state_folder().iterdir())
    assert (b"otters" in left, rollout.id.encode() in left) == (False, False)


def test_a_file_that_is_named_leaves_nothing_in_it(tmp_path):
    assert figures(Rollout().ask().answer(100).save(tmp_path))[0]["input"] == 100
    assert not database().exists()
    folder = keep(Rollout(MONDAY + 60).ask("Listed").answer(200)).parent
    assert figures(folder, Rollout().ask("Otters").answer(100).save(tmp_path))[0]["input"] == 300
    assert [word in database().read_bytes() for word in (b"Listed", b"Otters")] == [True, False]


def test_a_secret_in_a_prompt_or_a_command_is_neither_kept_nor_printed():
    token = "ghp_" + "Ab3dEf6hIj9lMn2pQr5tUv8xYz1BAb3dEf6h"
    rollout = Rollout(git={"repository_url": f"https://me:{token}@example.com/us/shop"}).ask(f"Use {token}")
    keep(rollout.run(f"gh {token}", 100).run(f"curl -u {token} x", 200).run(f"T={token}", 300).answer(400))
    printed = run("usage", "--json", "--top=9").stdout + run("sessions", "--json").stdout
    assert "curl -u [hidden:github-token] x" in printed
    assert b"curl -u [hidden:github-token] x" in (kept := database().read_bytes())
    assert (token[:10] in printed, token[:10].encode() in kept) == (False, False)


def test_a_proxy_that_looks_for_an_id_writes_nothing():
    keep(first := Rollout().ask().answer(100))
    assert (len(flowfile.located(first.id).steps), database().exists()) == (1, False)
    listed()
    before = database().read_bytes()
    keep(second := Rollout(MONDAY + 60).ask().answer(100).answer(200))
    assert (len(flowfile.located(second.id).steps), database().read_bytes()) == (2, before)


def test_a_new_price_table_applies_to_old_turns_and_no_file_is_read_for_it(reads, monkeypatch):
    keep(Rollout().ask().answer(1000))
    assert listed()[0]["cost"] < 1
    monkeypatch.setattr(catalog, "_prices", lambda: 1)
    monkeypatch.setattr(prices, "rates", lambda *arguments: prices.Rates(1, 1, 1, 1))
    assert (listed()[0]["cost"], len(reads)) == (1100, 1)
    monkeypatch.setattr(catalog, "_code", lambda: 1)
    assert (listed()[0]["cost"], len(reads)) == (1100, 2)


@pytest.mark.parametrize("mode", ["NORMAL", "EXCLUSIVE"])
def test_another_program_that_holds_it_stops_nothing(mode, monkeypatch):
    monkeypatch.setattr(store, "_SECONDS_TO_WAIT", 0.01)
    keep(rollout := Rollout().ask().answer(100))
    listed()
    with contextlib.closing(sqlite3.connect(database())) as other:
        other.executescript(f"PRAGMA locking_mode = {mode}; BEGIN EXCLUSIVE")
        keep(rollout.ask().answer(200))
        assert json.loads(run("usage", "--json").stdout)[0]["input"] == 300
        with contextlib.closing(store.Store(database())) as waiting:
            waiting.put(b"key", None, 1)
            waiting._save()
            assert waiting._database.execute("PRAGMA busy_timeout").fetchone() == (0,)
