"""The catalog changes how soon the answers come, and never what they are."""

import contextlib
import json
import os
import random
import sqlite3
import sys

import pytest

from mitmcodex.accounts.home import state_folder
from mitmcodex.catalog import catalog, notes
from mitmcodex.conversation import prices
from tests.catalog.places import in_history, keep, listed, patch, turns
from tests.usage.rollout_writer import MONDAY, Rollout, limits
from tests.usage.written import NOON, figures, run, said, turn


def database():
    return state_folder() / catalog.NAME


def answers(name):
    commands = (["sessions"], ["usage"], ["usage", "--by=day", "--since=2026-10-19T10:20Z"], ["turns", name])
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
    world = World(chance := random.Random(seed))
    changes = ["start", "grow", "grow", "fork", "carry_on", "record", "record", "rewrite", "cut", "delete"]
    answers("last")
    for change in chance.sample([*changes, "damage_catalog", "damage_catalog"], 12):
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
    assert (len(listed()), len(figures()), reads) == (2, 1, [path.name for path in paths])
    keep(second.ask().answer(200))
    assert (figures()[0]["input"], reads[2:]) == (400, [paths[1].name])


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


def test_it_is_private_holds_only_names_and_loses_those_with_their_file():
    rollout = Rollout().ask("Rename the otters").run("ls", 100, prints="walrus").ask("And the seals").answer(200)
    path = keep(rollout)
    keep(Rollout(MONDAY + 60).ask().answer(100))
    listed()
    assert sys.platform == "win32" or database().stat().st_mode & 0o777 == 0o600
    assert [word in database().read_bytes() for word in (b"otters", b"walrus", b"seals")] == [True, False, False]
    path.unlink()
    listed()
    left = b"".join(file.read_bytes() for file in state_folder().iterdir())
    assert (b"otters" in left, rollout.id.encode() in left) == (False, False)


def test_a_file_that_is_named_leaves_nothing_in_it(tmp_path):
    assert figures(Rollout().ask().answer(100).save(tmp_path))[0]["input"] == 100
    assert not database().exists()


def test_a_new_price_table_applies_to_old_turns_and_no_file_is_read_for_it(reads, monkeypatch):
    keep(Rollout().ask().answer(1000))
    assert listed()[0]["cost"] < 1
    monkeypatch.setattr(catalog, "_prices", lambda: 1)
    monkeypatch.setattr(prices, "rates", lambda *arguments: prices.Rates(1, 1, 1, 1))
    assert (listed()[0]["cost"], len(reads)) == (1100, 1)
    monkeypatch.setattr(catalog, "_code", lambda: 1)
    assert (listed()[0]["cost"], len(reads)) == (1100, 2)


def test_another_command_that_holds_it_stops_nothing(monkeypatch):
    monkeypatch.setattr("mitmcodex.cli.reading.CATALOG_WAIT", 0)
    keep(rollout := Rollout().ask().answer(100))
    listed()
    with contextlib.closing(sqlite3.connect(database())) as other:
        other.execute("BEGIN EXCLUSIVE")
        keep(rollout.ask().answer(200))
        assert json.loads(run("usage", "--json").stdout)[0]["input"] == 300
