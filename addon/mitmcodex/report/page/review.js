// What Codex did in some turns: the files that it changed, and what failed. `mitmcodex actions` tells the same.

const [FIRST_FILES, FIRST_FAILURES] = conversations.length > 1 ? [8, 4] : [25, 8];
const SHORT_DIFF = 20; // lines
const OPEN_LINES = 40; // of diffs, before the other files start folded

const placeLink = (action) => h("a", { href: action.link }, `${action.earlier ? "before " : ""}${turnName(action.turn)}`);

const inThread = (turn) => !shown && (conversations[1] || turn.thread.parent) && h(".faint.name", null, `in ${threadName(turn.thread)}`);
const linesIn = (change) => change.diff.split("\n").length;

/** The actions of some turns, and each changed file with just their changes. */
function doneIn(listed) {
  const within = new Set(listed);
  const narrowed = (file) => {
    const changes = file.changes.filter((change) => within.has(change.action.turn));
    return { ...file, changes, state: changes.length === file.changes.length ? file.state : changes.length && changeName(changes.at(-1)) };
  };
  return { done: actions.filter((action) => within.has(action.turn)), files: data.changed.map(narrowed).filter((file) => file.changes.length) };
}

function filesChanged(files) {
  const unsure = files.filter((file) => file.changes.every((change) => change.doubt)).length;
  return `${counted(files.length - unsure, "file")} changed${unsure ? `, and perhaps ${whole(unsure)} more` : ""}`;
}

function review(listed) {
  const { done, files } = doneIn(listed);
  const broken = listed.filter((turn) => turn.error && !hasFailed(turn));
  if (!done.length && !broken.length) return h("p.faint.facts", null, "Codex ran no command and changed no file.");
  return h(".review", null, filesCard(files), failuresCard(done, broken));
}

function threadReview(thread) {
  const { done, files } = doneIn(thread.turns);
  const failed = done.filter((action) => action.status === "failed");
  const summary = `${filesChanged(files)}. ${whole(failed.length)} of ${counted(done.length, "action")} failed.`;
  return done.length && folded(".overall", summary, () => review(thread.turns));
}

/** Short diffs start open, as far as there is room, since one changed line is easily missed and may matter most. */
function filesCard(files) {
  const linesOf = (file) => file.changes.reduce((lines, change) => lines + 2 + (linesIn(change) > SHORT_DIFF ? 0 : linesIn(change)), 0);
  const candidates = files.slice(0, FIRST_FILES).filter((file) => file.changes.some((change) => change.diff && linesIn(change) <= SHORT_DIFF));
  let room = OPEN_LINES;
  const open = new Set(candidates.sort((a, b) => linesOf(a) - linesOf(b)).filter((file) => (room -= linesOf(file)) >= 0));
  const row = (file, index) => [file.project && file.project !== files[index - 1]?.project && h("p.faint.project", null, file.project), fileView(file, open.has(file))];
  return card(
    files.length ? filesChanged(files) : "No file changed",
    h("span.aside", null, lineCounts(files.flatMap((file) => file.changes))),
    h(".rows", null, paged(files, row, FIRST_FILES)),
    h("p.faint", null, "What a program writes by itself, as a formatter does, is not known."),
  );
}

function fileView(file, startsOpen) {
  const changeView = (change) => {
    const { action, diff } = change;
    const by = action.kind === "command" ? h("code", null, `$ ${action.text.split("\n", 1)[0].slice(0, LONGEST_NAME)}`) : change.what;
    const caption = h(".caption", null, placeLink(action), " · ", change.doubt, by, action.status !== "ok" && [" ", endingTag(action)], inThread(action.turn));
    const isFolded = startsOpen && linesIn(change) > SHORT_DIFF;
    return [caption, isFolded ? folded(".more", counted(linesIn(change), "line"), () => difference(diff)) : diff && difference(diff)];
  };
  const summary = [h("span.name", null, file.path), h("span.label", null, file.state), lineCounts(file.changes)];
  const element = folded(".strip.file", summary, () => paged(file.changes, changeView, 20));
  if (startsOpen) element.unfold();
  return element;
}

function failuresCard(done, broken) {
  const count = (status) => done.filter((action) => action.status === status).length;
  const sameness = (action) => `${action.turn.thread.link} ${action.text}`;
  const latest = new Map(done.map((action) => [sameness(action), action]));
  const repeats = Map.groupBy(done.filter((action) => action.status === "failed"), (action) => `${action.ending} ${sameness(action)}`);
  const rows = [
    ...[...repeats.values()].map((same) => () => failureView(same, latest.get(sameness(same[0])))),
    ...broken.map((turn) => () => brokenTurnView(turn)),
  ];
  const unknown = count("unknown");
  return card(
    `${whole(count("failed"))} of ${counted(done.length, "action")} failed${broken.length ? `, and ${counted(broken.length, "turn")}` : ""}`,
    h(".rows", null, paged(rows, (draw) => draw(), FIRST_FAILURES)),
    unknown && h("p.faint", null, `How ${whole(unknown)} ended is unknown. A script need not print an exit code, and then only a newer Codex's rollout has it.`),
    count("running") && h("p.faint", null, `${whole(count("running"))} still ran when the capture ended.`),
  );
}

/** `latest` is the last run of the same command, which may have gone well. */
function failureView(same, latest) {
  const last = same.at(-1);
  const places = paged(same, (action, index) => [index > 0 && " · ", placeLink(action)], 4);
  const outcome = last.kind === "command" && latest.status === "ok" && [" · passed in ", placeLink(latest)];
  return h(
    ".failure",
    null,
    h("a", { href: last.link }, endingTag(last), h("code", null, last.text.slice(0, LONGEST_NAME))),
    last.reason && h(".reason.faint", null, last.reason),
    h(".faint", null, same[1] && `${whole(same.length)} times: `, places, outcome),
    inThread(last.turn),
  );
}

function brokenTurnView(turn) {
  const what = h("a", { href: turn.link }, h("span.tag.failed", null, turn.outcome || "failed"), h("span.reason", null, turn.error));
  return h(".failure", null, what, h(".faint", null, h("a", { href: turn.link }, turnName(turn))), inThread(turn));
}
